/* Gathering: the ranks first tell each other what they have, and then each broadcasts its own. */
#include "base/hash.h"
#include "client/lib/control/leader.h"
#include "client/lib/listing.h"
#include "wire/generation.h"

#include <stdlib.h>

#define EVERY_RANK (-1)

/* One rank's row of a table that is summed over all. A rank that drains leaves its row zero. */
typedef struct offer {
    int64_t dtype, len, root;
} offer;

/* Runs operations that have the caller's name, but ids of their own. */
static gkv_status run_apart(gkv *kv, const gkv_op *ops, size_t count, bool declines, fault *err)
{
    gkv_request *r;
    TRY(request_new(kv, ops, count, sizeof *ops, &r, err));
    for (op *o = r->core.ops; o < r->core.ops + count; o++) {
        o->id = hash_u64(o->kind == GKV_BROADCAST ? (uint64_t)o->args.root : UINT64_MAX, o->id);
        o->declines = declines;
        if (declines)
            o->args.out = GKV_NO_TENSOR;
    }
    gkv_status status = request_execute(r, err);
    gkv_request_free(r);
    return status;
}

static gkv_status exchange_offers(gkv *kv, const char *name, gkv_tensor data, int root,
                                  offer *offers, fault *err)
{
    const offer own = offers[kv->rank] = (offer){data.dtype, (int64_t)data.len, root};
    gkv_tensor table = GKV_I64(offers, (size_t)kv->size * sizeof *offers / sizeof(int64_t));
    TRY(run_apart(kv, &(gkv_op){GKV_ALLREDUCE, .key = name, .in = table, .out = table}, 1, false,
                  err));
    if (offers[kv->rank].dtype != own.dtype || offers[kv->rank].len != own.len)
        return fault_protocol(err, "gather '%s': this rank's offer came back changed", name);
    for (int rank = 0; rank < kv->size; rank++) {
        const offer *o = &offers[rank];
        if (o->dtype && (!dtype_valid((int)o->dtype) || (uint64_t)o->len > MAX_KEY_ELEMS))
            return fault_protocol(err, "gather '%s': rank %d offers nonsense", name, rank);
        if (o->dtype && o->root != root)
            return fault_set(err, GKV_E_MISMATCH, "gather '%s': ranks %d and %d differ on its root",
                             name, rank, (int)kv->rank);
    }
    return GKV_OK;
}

/* With no `parts`, this rank only sends. */
static gkv_status exchange_data(gkv *kv, const char *name, gkv_tensor data, const offer *offers,
                                gkv_list *parts, gkv_op *ops, fault *err)
{
    size_t count = 0;
    for (int rank = 0; rank < kv->size; rank++) {
        gkv_dtype dtype = offers[rank].dtype ? (gkv_dtype)offers[rank].dtype : GKV_DTYPE_U8;
        gkv_tensor out = gkv_tensor_of(dtype, ops, (uint64_t)offers[rank].len);
        if (parts) {
            gkv_tensor *item = listing_add(parts, sizeof *item);
            out.data = listing_alloc(parts, out.len * dtype_size(dtype));
            if (parts->failed)
                return fault_no_memory(err);
            *item = out;
        }
        if (out.len == 0)
            continue;
        ops[count] = (gkv_op){GKV_BROADCAST, .key = name, .out = out, .root = rank};
        if (rank == kv->rank) {
            ops[count].in = data;
            ops[count].out = parts ? out : GKV_NO_TENSOR;
        }
        count++;
    }
    return run_apart(kv, ops, count, !parts, err);
}

static gkv_status check_arguments(gkv *kv, gkv_tensor data, gkv_list **parts, fault *err)
{
    TRY(client_check_blocking(kv, err));
    if (is_observer(kv))
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "role=observer cannot gather: it is not part of a run");
    if (!parts || !dtype_valid((int)data.dtype) || data.len > MAX_KEY_ELEMS ||
        (data.len && !data.data))
        return fault_set(err, GKV_E_INVALID,
                         "gather needs a tensor, and somewhere to put the list");
    *parts = NULL;
    return GKV_OK;
}

static gkv_status try_gather(gkv *kv, const char *name, gkv_tensor data, int root, gkv_list **parts,
                             fault *err)
{
    bool receives = root == EVERY_RANK || root == kv->rank;
    offer *offers = calloc((size_t)kv->size, sizeof *offers);
    gkv_op *ops = calloc((size_t)kv->size, sizeof *ops);
    gkv_list *l = listing_new(LIST_OF_TENSORS);
    gkv_status status = offers && ops && l ? exchange_offers(kv, name, data, root, offers, err)
                                           : fault_no_memory(err);
    if (status == GKV_OK) {
        status = exchange_data(kv, name, data, offers, receives ? l : NULL, ops, err);
        if (status != GKV_OK && !needs_another_try(kv, status)) /* the others are waiting */
            client_fail(kv, err, 0);
    }
    free(offers);
    free(ops);
    if (receives)
        return listing_finish(l, status, parts, err);
    gkv_list_free(l);
    return status;
}

/* A rank that is lost before it has sent all of its part offers none the next time. */
static gkv_status gather(gkv *kv, const char *name, gkv_tensor data, int root, gkv_list **parts,
                         fault *err)
{
    gkv_status status = try_gather(kv, name, data, root, parts, err);
    for (int tries = 1; tries < kv->size && needs_another_try(kv, status); tries++)
        status = try_gather(kv, name, data, root, parts, err);
    return status;
}

gkv_status gkv_gather(gkv *kv, const char *name, gkv_tensor data, int root, gkv_list **parts)
{
    fault *err = thread_fault();
    TRY(check_arguments(kv, data, parts, err));
    if (root < 0 || root >= kv->size)
        return fault_set(err, GKV_E_INVALID, "root %d is not one of the %d ranks", root,
                         (int)kv->size);
    return gather(kv, name, data, root, parts, err);
}

gkv_status gkv_allgather(gkv *kv, const char *name, gkv_tensor data, gkv_list **parts)
{
    TRY(check_arguments(kv, data, parts, thread_fault()));
    return gather(kv, name, data, EVERY_RANK, parts, thread_fault());
}
