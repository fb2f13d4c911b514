#include "shard/part.h"

#include "shard/pin.h"
#include "shard/round.h"

#include <inttypes.h>
#include <string.h>

part *part_new(job *j, uint64_t id, const char *name, bool is_key)
{
    size_t name_bytes = strlen(name) + 1;
    part *p = pool_alloc(j->shard->tools.pool, sizeof *p + name_bytes);
    if (!p || !map_put(&j->parts, id, p)) {
        pool_release(p);
        return NULL;
    }
    p->job = j;
    p->id = id;
    p->kind = &tensor_kind;
    p->serial = ++j->next_serial;
    memcpy(p->name, name, name_bytes);
    list_init(&p->packets);
    list_init(&p->waiters);
    list_init(&p->in_waited_on);
    list_init(&p->pins);
    list_init(&p->eviction.link);
    list_append(is_key ? &j->keys : &j->collectives, &p->link);
    return p;
}

uint64_t part_bytes(const part *p)
{
    enum { MESSAGE_BYTES = 320 }; /* an answer that waits for its connection */
    const run *r = job_live_run(p->job);
    uint64_t ranks = r ? r->size : 1;
    uint64_t bytes = pool_cost(sizeof *p + strlen(p->name) + 1) + MAP_ENTRY_BYTES;
    if (p->data->filed.arrays)
        return bytes;
    bytes += pool_cost(sizeof(open_round) + ranks * sizeof(contribution)) + MESSAGE_BYTES;
    if (r && r->deterministic)
        bytes += (ranks - 1) * array_cost(p->data->len, stored_accumulator(p->data));
    return bytes;
}

gkv_status part_apply(part *p, change c, fault *err)
{
    c.key = p->id;
    pins_detach(p);
    return job_apply(p->job, &c, err);
}

void part_note(part *p, change c)
{
    c.key = p->id;
    if (c.kind == CHANGE_SET || c.kind == CHANGE_DELETE)
        pins_detach(p);
    job_note(p->job, &c);
}

void part_take_data(part *p)
{
    const stored *data = p->data = slot_find(&p->job->slot, p->id);
    if (!data)
        return;
    p->kind = !stored_is_key(data) ? collective_part_kind(data->collective.kind)
              : data->filed.arrays ? &filed_kind
              : data->table        ? &table_kind
                                   : &tensor_kind;
}

gkv_status part_define(part *p, change c, fault *err)
{
    TRY(part_apply(p, c, err));
    part_take_data(p);
    if (account_resize(&p->job->memory, stored_use(p->data), &p->reserved_bytes, part_bytes(p),
                       err) == GKV_OK)
        return GKV_OK;
    part_empty(p);
    return err->status;
}

void part_drop_packets(part *p)
{
    for (packet *old; (old = LIST_POP(&p->packets, packet, link));) {
        slice_drop(&old->payload);
        pool_release(old);
    }
}

void part_empty(part *p)
{
    round_free(p->round);
    part_drop_packets(p);
    list_remove(&p->eviction.link);
    if (!p->data)
        return;
    account_release(&p->job->memory, stored_use(p->data), p->reserved_bytes);
    part_note(p, (change){CHANGE_DELETE});
    p->data = NULL;
    p->reserved_bytes = p->funded_run = 0;
}

void part_remove(part *p, const fault *why)
{
    LIST_EACH (waiter, w, &p->waiters, in_part) {
        if (w->kind != WAIT_CREATE)
            peer_refuse(w->peer, &w->asked, why);
        waiter_free(w);
    }
    part_empty(p);
    map_remove(&p->job->parts, p->id);
    list_remove(&p->in_waited_on);
    list_remove(&p->link);
    pool_release(p);
}

void parts_remove(list *parts, const fault *why)
{
    LIST_EACH (part, p, parts, link)
        part_remove(p, why);
}

part *part_find(const message *m, fault *err)
{
    part *p = map_get(&m->job->parts, m->frame->key);
    if (p && part_is_ready(p) && p->data->birth == m->frame->birth && part_is_key(p))
        return p;
    fault_format(err, GKV_E_NOT_FOUND, "it has been deleted, or this server has lost its part");
    return NULL;
}

uint32_t part_next_round(part *p)
{
    if (p->era != p->job->era) {
        p->era = p->job->era;
        p->rounds = 0;
        memset(p->configured_by, 0, sizeof p->configured_by);
    }
    return p->rounds;
}

gkv_status part_check_range(const part *p, const frame *f, uint64_t cursor, fault *err)
{
    uint64_t end = cursor + f->len_elems;
    bool whole_chunks = f->len_elems > 0 && f->len_elems % CODEC_CHUNK_ELEMS == 0;
    if (f->offset == p->data->first + cursor && end <= page_end(cursor, p->data->len) &&
        (whole_chunks || end == p->data->len))
        return GKV_OK;
    return fault_protocol(err, "%u elements of '%s' at %" PRIu64 ", where %" PRIu64 " is next",
                          f->len_elems, p->name, f->offset, p->data->first + cursor);
}

gkv_status message_values(message *m, slice *values, fault *err)
{
    const frame *f = m->frame;
    m->job->stats.wire_bytes_in += m->payload->len;
    if (f->codec != CODEC_NONE || f->flags & FLAG_ZSTD)
        return payload_decode(&m->job->shard->tools, f, *m->payload, NULL, values, err);
    *values = *m->payload;
    *m->payload = (slice){0};
    return GKV_OK;
}

void part_send(part *p, peer *to, const frame *f, slice values, packing how)
{
    p->job->stats.plain_bytes_out += f->len_elems * dtype_size(p->data->spec.dtype);
    how.zstd &= !to->traits.plain;
    outbox_add_values(&to->out, f, values, how);
}
