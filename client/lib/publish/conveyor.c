#include "client/lib/publish/conveyor.h"

#include "client/lib/errors.h"

#include <stdlib.h>

#define CALLS_IN_FLIGHT 32
#define FULL_CALL_BYTES (FRAME_MAX_PAYLOAD_BYTES - FULL_PAGE_BYTES - KIB)

/* Parcels for one shard, which are chained by their indices. */
typedef struct batch {
    size_t first, last, count;
    uint64_t page_bytes, sent_bytes;
    gkv_request *call;
} batch;

typedef struct passage {
    const conveyor *conveyor;
    uint8_t *items;
    size_t item_bytes;
    size_t *next;
    batch *filling; /* by shard */
    batch flying[CALLS_IN_FLIGHT];
    size_t sent, landed;
} passage;

static parcel *parcel_at(const passage *p, size_t index)
{
    return (parcel *)(p->items + index * p->item_bytes);
}

static gkv_status take_reply(const passage *p, const batch *b, fault *err)
{
    const conveyor *c = p->conveyor;
    TRY(on_behalf(gkv_wait(b->call, -1), err));
    reader reply = reply_of(b->call, 0);
    for (size_t n = 0, index = b->first; n < b->count; n++, index = p->next[index])
        TRY(c->take(c->arg, parcel_at(p, index), &reply, err));
    return check_read(&reply, "answer about pages", err);
}

static gkv_status land_oldest(passage *p, fault *err)
{
    batch *b = &p->flying[p->landed++ % CALLS_IN_FLIGHT];
    gkv_status status = take_reply(p, b, err);
    gkv_request_free(b->call);
    return status;
}

/* Leaves the batch empty. */
static gkv_status dispatch(passage *p, uint32_t shard_index, batch *b, fault *err)
{
    const conveyor *c = p->conveyor;
    if (b->count == 0)
        return GKV_OK;
    if (p->sent - p->landed == CALLS_IN_FLIGHT)
        TRY(land_oldest(p, err));
    TRY(calls_new(c->kv, (audience){shard_index, 1}, c->header, NULL, &b->call, err));
    op *o = b->call->core.ops;
    for (size_t n = 0, index = b->first; n < b->count; n++, index = p->next[index])
        c->put(c->arg, parcel_at(p, index), &o->call.frame, &o->call.body);
    if (o->call.body.failed) {
        gkv_request_free(b->call);
        return fault_no_memory(err);
    }
    request_submit(b->call);
    p->flying[p->sent++ % CALLS_IN_FLIGHT] = *b;
    *b = (batch){0};
    return GKV_OK;
}

static gkv_status load(passage *p, size_t index, fault *err)
{
    const parcel *item = parcel_at(p, index);
    uint32_t shard_index = place_row(worker_layout(p->conveyor->kv->worker), item->id);
    batch own = {0}, *b = item->alone ? &own : &p->filling[shard_index];
    *(b->count++ ? &p->next[b->last] : &b->first) = index;
    b->last = index;
    b->page_bytes += item->page_bytes;
    b->sent_bytes += item->sent_bytes;
    bool is_full = b->count == MOST_BATCH_PAGES || b->sent_bytes > FULL_CALL_BYTES ||
                   b->page_bytes + FULL_PAGE_BYTES > MOST_BATCH_BYTES / 4;
    return item->alone || is_full ? dispatch(p, shard_index, b, err) : GKV_OK;
}

static gkv_status pass_until_done(passage *p, size_t count, fault *err)
{
    for (size_t before = SIZE_MAX; before != p->sent;) {
        before = p->sent;
        for (size_t index = 0; index < count; index++)
            if (!parcel_at(p, index)->done)
                TRY(load(p, index, err));
        for (uint32_t i = 0; i < shard_count(p->conveyor->kv); i++)
            TRY(dispatch(p, i, &p->filling[i], err));
        while (p->landed < p->sent)
            TRY(land_oldest(p, err));
    }
    return GKV_OK;
}

gkv_status conveyor_run(const conveyor *c, void *items, size_t count, size_t item_bytes, fault *err)
{
    passage p = {c, items, item_bytes, calloc(count + 1, sizeof(size_t)),
                 calloc(shard_count(c->kv), sizeof(batch))};
    gkv_status status =
        p.next && p.filling ? pass_until_done(&p, count, err) : fault_no_memory(err);
    while (p.landed < p.sent)
        gkv_request_free(p.flying[p.landed++ % CALLS_IN_FLIGHT].call);
    free(p.next);
    free(p.filling);
    return status;
}
