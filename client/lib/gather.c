#include "client/lib/gather.h"

#include "base/hash.h"
#include "client/lib/control/leader.h"
#include "client/lib/listing.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#define EVERY_RANK (-1)

typedef struct offer {
    uint64_t len;
    int32_t dtype, root;
} offer;

/* Where this rank's bytes go, among `total`. With no `all` it only sends. */
typedef struct placing {
    gkv_tensor own;
    uint64_t first, total;
    void *all;
} placing;

/* Gathers have the caller's name, but ids of their own. `*whole` says whether all the bytes came.
 */
static gkv_status put_together(gkv *kv, const char *name, uint64_t stage, placing p, bool *whole,
                               fault *err)
{
    TRY(check_name("key", name, GKV_MAX_KEY_BYTES, err));
    gkv_request *r;
    TRY(request_new_blank(kv, OP_GATHER, 1, &r, err));
    key_spec spec = {.dtype = GKV_DTYPE_U8, .len = p.total};
    op *o = r->core.ops;
    o->id = hash_u64(stage, collective_id(name));
    o->spec = &spec;
    o->args.key = name;
    o->args.in = p.own;
    o->args.first = p.first;
    o->args.out = p.all ? GKV_U8(p.all, p.total) : GKV_NO_TENSOR;
    kv->newcomer = false;
    gkv_status status = request_execute(r, err);
    *whole = !(o->step.reply_flags & FLAG_ORPHAN);
    gkv_request_free(r);
    return status;
}

gkv_status gather_entries(gkv *kv, const char *name, const void *own, size_t entry_bytes, void *all,
                          fault *err)
{
    placing p = {GKV_U8(own, entry_bytes), (uint64_t)kv->rank * entry_bytes,
                 (uint64_t)kv->size * entry_bytes, all};
    TRY(put_together(kv, name, 0, p, &(bool){0}, err));
    if (memcmp((uint8_t *)all + p.first, own, entry_bytes) != 0)
        return fault_protocol(err, "gather '%s': this rank's entry came back changed", name);
    return GKV_OK;
}

static uint64_t offer_bytes(const offer *o)
{
    return o->dtype ? o->len * dtype_size(o->dtype) : 0;
}

/* Learns the offers, and from them this rank's place. */
static gkv_status exchange_offers(gkv *kv, const char *name, offer own, offer *offers, placing *p,
                                  fault *err)
{
    TRY(gather_entries(kv, name, &own, sizeof own, offers, err));
    for (int rank = 0; rank < kv->size; rank++) {
        const offer *o = &offers[rank];
        if (o->dtype && (!dtype_valid(o->dtype) || o->len > MAX_KEY_ELEMS))
            return fault_protocol(err, "gather '%s': rank %d offers nonsense", name, rank);
        if (o->dtype && o->root != own.root)
            return fault_set(err, GKV_E_MISMATCH, "gather '%s': ranks %d and %d differ on its root",
                             name, rank, (int)kv->rank);
        p->first = rank == kv->rank ? p->total : p->first;
        p->total += offer_bytes(o);
    }
    if (p->total > MAX_KEY_ELEMS)
        return fault_set(err, GKV_E_INVALID, "gather '%s' has more than 2^48 bytes in all", name);
    return GKV_OK;
}

/* The parts came end to end, into memory with room to spare, and each is moved up to be aligned. */
static void list_parts_apart(gkv_list *l, const offer *offers, int count, const placing *p)
{
    enum { ALIGNMENT = alignof(max_align_t) };
    uint64_t from = p->total;
    for (int rank = 0; rank < count; rank++)
        listing_add(l, sizeof(gkv_tensor));
    for (int rank = count - 1; rank >= 0 && !l->failed; rank--) {
        const offer *o = &offers[rank];
        from -= offer_bytes(o);
        uint8_t *to = (uint8_t *)p->all + (from / ALIGNMENT + (uint64_t)rank) * ALIGNMENT;
        if (offer_bytes(o) > 0)
            memmove(to, (uint8_t *)p->all + from, offer_bytes(o));
        *(gkv_tensor *)l->items[rank] =
            gkv_tensor_of(o->dtype ? (gkv_dtype)o->dtype : GKV_DTYPE_U8, to, o->dtype ? o->len : 0);
    }
}

/* With no `parts`, this rank only sends. */
static gkv_status exchange_data(gkv *kv, const char *name, const offer *offers, placing p,
                                gkv_list *parts, fault *err)
{
    if (parts && !(p.all = listing_alloc(parts, p.total + (size_t)kv->size * alignof(max_align_t))))
        return fault_no_memory(err);
    bool whole = true;
    if (p.total > 0)
        TRY(put_together(kv, name, 1, p, &whole, err));
    if (!whole)
        return fault_set(err, GKV_E_LOST, "gather '%s': a rank was lost while it sent", name);
    if (parts)
        list_parts_apart(parts, offers, kv->size, &p);
    return GKV_OK;
}

static gkv_status try_gather(gkv *kv, const char *name, gkv_tensor data, int root, gkv_list **parts,
                             fault *err)
{
    bool receives = root == EVERY_RANK || root == kv->rank;
    offer own = {data.len, (int32_t)data.dtype, root};
    offer *offers = calloc((size_t)kv->size, sizeof *offers);
    gkv_list *l = listing_new(LIST_OF_TENSORS);
    placing p = {GKV_U8(data.data, offer_bytes(&own))};
    gkv_status status =
        offers && l ? exchange_offers(kv, name, own, offers, &p, err) : fault_no_memory(err);
    if (status == GKV_OK) {
        status = exchange_data(kv, name, offers, p, receives ? l : NULL, err);
        if (status != GKV_OK && !needs_another_try(kv, status)) /* the others are waiting */
            client_fail(kv, err, 0);
    }
    free(offers);
    if (receives)
        return listing_finish(l, status, parts, err);
    gkv_list_free(l);
    return status;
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
