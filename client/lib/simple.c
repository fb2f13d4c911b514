/* The blocking calls that are one operation each. */
#include "gradkv.h"

static gkv_status run(gkv *kv, gkv_op op)
{
    return gkv_execute(kv, &op, 1, NULL);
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

gkv_status gkv_allreduce(gkv *kv, const char *name, gkv_tensor data, const char *options)
{
    return run(kv,
               (gkv_op){GKV_ALLREDUCE, .key = name, .in = data, .out = data, .options = options});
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

gkv_status gkv_barrier(gkv *kv)
{
    return run(kv, (gkv_op){GKV_BARRIER});
}

gkv_status gkv_drain(gkv *kv)
{
    return run(kv, (gkv_op){GKV_DRAIN});
}
