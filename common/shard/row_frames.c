#include "shard/row_frames.h"

#include "wire/rows.h"

static void row_frame_free(row_frame *c)
{
    account_release(c->payer, MEMORY_WORKING, c->reserved_bytes);
    slice_drop(&c->payload);
    slice_drop(&c->values);
    pool_release(c);
}

void row_frames_drop(row_frames *all)
{
    for (row_frame *c = all->first, *next; c; c = next) {
        next = c->next;
        row_frame_free(c);
    }
    *all = (row_frames){0};
}

static gkv_status unpack(row_frame *c, const part *p, message *m, bool has_values, fault *err)
{
    scratch *tools = &m->job->shard->tools;
    const seat *at = &m->from->seat;
    size_t id_bytes = c->count * sizeof *c->ids;
    if (m->payload->owner)
        c->payload = slice_ref(*m->payload);
    else if (!slice_copy(tools->pool, m->payload->data, m->payload->len, &c->payload))
        return fault_no_memory(err);
    c->ids = (const uint64_t *)c->payload.data;
    for (const uint64_t *id = c->ids; id < c->ids + c->count; id++)
        if (row_server(*id, at->servers) != at->server || row_lane(*id, at->lanes) != at->lane)
            return fault_protocol(err, "a row of '%s' that does not belong here", p->name);
    if (!has_values)
        return GKV_OK;
    slice rest = {c->payload.owner, c->payload.data + id_bytes, c->payload.len - id_bytes};
    m->job->stats.wire_bytes_in += c->payload.len;
    m->job->stats.plain_bytes_in += id_bytes + m->frame->len_elems * sizeof(float);
    return rows_decode(tools, m->frame, rest, p->data->table->dim, &c->values, err);
}

gkv_status row_frames_add(row_frames *all, const part *p, message *m, fault *err)
{
    const frame *f = m->frame;
    bool has_values = f->type == FRAME_PUSH_ROWS || f->type == FRAME_SET_ROWS;
    if (f->id_count > m->payload->len / sizeof(uint64_t) ||
        all->count + f->id_count > GKV_MAX_IDS ||
        f->len_elems != (has_values ? f->id_count * p->data->table->dim : 0))
        return fault_protocol(err, "rows that do not fit table '%s'", p->name);
    if (f->id_count == 0)
        return GKV_OK;
    row_frame *c = pool_alloc(m->job->shard->tools.pool, sizeof *c);
    if (!c)
        return fault_no_memory(err);
    c->count = f->id_count;
    c->payer = peer_account(m->from);
    gkv_status status = unpack(c, p, m, has_values, err);
    uint64_t bytes =
        KIB + c->payload.len + (c->values.owner == c->payload.owner ? 0 : c->values.len);
    if (status == GKV_OK && account_reserve(c->payer, MEMORY_WORKING, bytes, err) != GKV_OK)
        status = fault_prefix(err, "receiving rows of table '%s'", p->name);
    if (status != GKV_OK) {
        row_frame_free(c);
        return status;
    }
    c->reserved_bytes = bytes;
    *(all->first ? &all->last->next : &all->first) = c;
    all->last = c;
    all->count += c->count;
    return GKV_OK;
}

size_t row_progress_take(row_progress *at, size_t most)
{
    size_t count = min_u64(at->frame->count - at->in_frame, most);
    at->done += count;
    at->in_frame += count;
    if (at->in_frame == at->frame->count) {
        at->frame = at->frame->next;
        at->in_frame = 0;
    }
    return count;
}
