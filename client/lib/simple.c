/* The blocking calls that only spell out a batch. */
#include "client/lib/client.h"
#include "client/lib/errors.h"

#include <stdlib.h>

static gkv_status run(gkv *kv, gkv_op one)
{
    return gkv_execute(kv, &one, 1, NULL);
}

gkv_status gkv_init(gkv *kv, const char *key, gkv_tensor value, const char *options)
{
    return run(kv, (gkv_op){GKV_INIT, .key = key, .in = value, .out = value, .options = options});
}

gkv_status gkv_push(gkv *kv, const char *key, gkv_tensor gradient)
{
    return run(kv, (gkv_op){GKV_PUSH, GKV_DETACH, key, .in = gradient});
}

gkv_status gkv_pull(gkv *kv, const char *key, gkv_tensor out)
{
    return run(kv, (gkv_op){GKV_PULL, .key = key, .out = out});
}

gkv_status gkv_pushpull(gkv *kv, const char *key, gkv_tensor gradient, gkv_tensor out)
{
    return run(kv, (gkv_op){GKV_PUSHPULL, .key = key, .in = gradient, .out = out});
}

gkv_status gkv_set(gkv *kv, const char *key, gkv_tensor value)
{
    return run(kv, (gkv_op){GKV_SET, .key = key, .in = value});
}

gkv_status gkv_delete(gkv *kv, const char *key)
{
    return run(kv, (gkv_op){GKV_DELETE, .key = key});
}

gkv_status gkv_configure(gkv *kv, const char *key, const char *options)
{
    return run(kv, (gkv_op){GKV_CONFIGURE, .key = key, .options = options});
}

gkv_status gkv_init_table(gkv *kv, const char *table, const char *options)
{
    return run(kv, (gkv_op){GKV_INIT_TABLE, .key = table, .options = options});
}

gkv_status gkv_pull_rows(gkv *kv, const char *table, const uint64_t *ids, size_t count,
                         gkv_tensor out)
{
    return run(kv,
               (gkv_op){GKV_PULL_ROWS, .key = table, .out = out, .ids = ids, .id_count = count});
}

gkv_status gkv_push_rows(gkv *kv, const char *table, const uint64_t *ids, size_t count,
                         gkv_tensor gradients)
{
    return run(kv, (gkv_op){GKV_PUSH_ROWS, GKV_DETACH, table, .in = gradients, .ids = ids,
                            .id_count = count});
}

gkv_status gkv_set_rows(gkv *kv, const char *table, const uint64_t *ids, size_t count,
                        gkv_tensor rows)
{
    return run(kv, (gkv_op){GKV_SET_ROWS, .key = table, .in = rows, .ids = ids, .id_count = count});
}

gkv_status gkv_delete_rows(gkv *kv, const char *table, const uint64_t *ids, size_t count)
{
    return run(kv, (gkv_op){GKV_DELETE_ROWS, .key = table, .ids = ids, .id_count = count});
}

gkv_status gkv_allreduce(gkv *kv, const char *name, gkv_tensor data, const char *options)
{
    return run(kv,
               (gkv_op){GKV_ALLREDUCE, .key = name, .in = data, .out = data, .options = options});
}

gkv_status gkv_reduce(gkv *kv, const char *name, gkv_tensor data, int root, const char *options)
{
    TRY(client_check(kv, thread_fault()));
    if (root < 0 || root >= kv->size)
        return fault_set(thread_fault(), GKV_E_INVALID, "root %d is not one of the %d ranks", root,
                         (int)kv->size);
    gkv_tensor out = root == kv->rank ? data : GKV_NO_TENSOR;
    return run(kv,
               (gkv_op){GKV_ALLREDUCE, .key = name, .in = data, .out = out, .options = options});
}

gkv_status gkv_broadcast(gkv *kv, const char *name, gkv_tensor data, int root)
{
    return run(kv, (gkv_op){GKV_BROADCAST, .key = name, .in = data, .out = data, .root = root});
}

gkv_status gkv_reduce_scatter(gkv *kv, const char *name, gkv_tensor all, gkv_tensor own,
                              const char *options)
{
    return run(
        kv, (gkv_op){GKV_REDUCE_SCATTER, .key = name, .in = all, .out = own, .options = options});
}

gkv_status gkv_allgather_into(gkv *kv, const char *name, gkv_tensor own, gkv_tensor all)
{
    return run(kv, (gkv_op){GKV_ALLGATHER, .key = name, .in = own, .out = all});
}

gkv_status gkv_send(gkv *kv, const char *name, gkv_tensor data, int to)
{
    return run(kv, (gkv_op){GKV_SEND, .key = name, .in = data, .root = to});
}

gkv_status gkv_receive(gkv *kv, const char *name, gkv_tensor out, int from)
{
    return run(kv, (gkv_op){GKV_RECEIVE, .key = name, .out = out, .root = from});
}

gkv_status gkv_all_to_all(gkv *kv, const char *name, const gkv_tensor *in, const gkv_tensor *out)
{
    fault *err = thread_fault();
    TRY(client_check(kv, err));
    if (!in || !out)
        return fault_set(err, GKV_E_INVALID,
                         "all_to_all needs an input and an output for each rank");
    int size = kv->size, own = kv->rank;
    gkv_op *ops = calloc(2 * (size_t)size + 1, sizeof *ops), *next = ops;
    if (!ops)
        return fault_no_memory(err);
    for (int rank = 0; rank < size; rank++) {
        if (in[rank].dtype || (rank == own && out[rank].dtype))
            *next++ = (gkv_op){GKV_SEND, .key = name, .in = in[rank],
                               .out = rank == own ? out[rank] : GKV_NO_TENSOR, .root = rank};
        if (out[rank].dtype && rank != own)
            *next++ = (gkv_op){GKV_RECEIVE, .key = name, .out = out[rank], .root = rank};
    }
    gkv_status status = gkv_execute(kv, ops, (size_t)(next - ops), NULL);
    free(ops);
    return status;
}

gkv_status gkv_barrier(gkv *kv)
{
    return run(kv, (gkv_op){GKV_BARRIER});
}

gkv_status gkv_drain(gkv *kv)
{
    return run(kv, (gkv_op){GKV_DRAIN});
}
