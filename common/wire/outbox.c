#include "wire/outbox.h"
#include "wire/carrier.h"

typedef struct queued {
    frame frame;
    slice payload;
    packing how;
    size_t own_bytes;
} queued;

static void enqueue(outbox *box, int64_t priority, queued item)
{
    queued *copy = pool_alloc(box->tools->pool, sizeof *copy);
    if (copy && heap_push(&box->frames, priority, copy)) {
        *copy = item;
        box->own_bytes += item.own_bytes;
        box->value_bytes += item.payload.len;
    } else {
        pool_release(copy);
        slice_drop(&item.payload);
        box->broken = true;
    }
    box->wake(box->wake_arg);
}

void outbox_add_values(outbox *box, const frame *f, slice payload, packing how)
{
    enqueue(box, f->priority, (queued){*f, payload, how, sizeof(queued)});
}

void outbox_add(outbox *box, const frame *f, writer *body)
{
    slice payload = {0};
    if (body) {
        if (body->failed || !slice_copy(box->tools->pool, body->data, body->len, &payload))
            box->broken = true;
        writer_fini(body);
    }
    enqueue(box, INT64_MAX, (queued){*f, payload, .own_bytes = sizeof(queued) + payload.len});
}

static void prefetch_frames(const heap *frames)
{
    size_t count = min_u64(frames->count, PREFETCH_GROUP);
    for (size_t i = 0; i < count; i++)
        pool_prefetch(frames->entries[i].item, sizeof(queued));
    for (size_t i = 0; i < count; i++) {
        const queued *item = frames->entries[i].item;
        prefetch(item->payload.owner, sizeof(buffer));
        prefetch_start(item->payload.data, item->payload.len);
    }
}

bool outbox_next(outbox *box, frame *f, slice *payload)
{
    queued *item = box->broken ? NULL : heap_pop(&box->frames);
    if (!item)
        return false;
    if (box->frames.count % PREFETCH_GROUP == 0)
        prefetch_frames(&box->frames);
    *f = item->frame;
    *payload = item->payload;
    /* Without the memory to pack them, values can still go as they are. */
    payload_encode(box->tools, f, payload, &(codec_params){.id = item->how.cast}, NULL);
    if (item->how.zstd)
        payload_compress(box->tools, f, payload);
    f->len_bytes = (uint32_t)payload->len;
    box->own_bytes -= item->own_bytes;
    box->value_bytes -= item->payload.len;
    pool_release(item);
    return true;
}

void outbox_clear(outbox *box)
{
    for (queued *item; (item = heap_pop(&box->frames));) {
        slice_drop(&item->payload);
        pool_release(item);
    }
    heap_fini(&box->frames);
    box->own_bytes = box->value_bytes = 0;
}

static void carry_queued(carrier *c, outbox *box, heap_entry *e)
{
    queued item = e->item ? *(queued *)e->item : (queued){0};
    CARRY(c, e->priority);
    CARRY(c, e->order);
    carry_frame(c, &item.frame);
    carry_slice(c, &item.payload);
    CARRY(c, item.how.cast);
    CARRY(c, item.how.zstd);
    CARRY(c, item.own_bytes);
    c->failed |= item.how.cast >= CODEC_COUNT;
    if (!c->reads)
        return;
    box->frames.next_order = e->order;
    enqueue(box, e->priority, item);
}

void outbox_carry(carrier *c, outbox *box)
{
    size_t count = carry_count(c, box->frames.count);
    for (size_t i = 0; i < count && carrier_is_well(c); i++)
        carry_queued(c, box, c->reads ? &(heap_entry){0} : &box->frames.entries[i]);
    CARRY(c, box->frames.next_order);
    box->broken |= carry_number(c, box->broken);
}
