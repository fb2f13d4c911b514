/* Pulling, setting, deleting and scanning rows. */
#include "shard/table.h"
#include "wire/rows.h"

#include <math.h>

#define SCAN_PAGE_BYTES (512 * KIB)
#define SCAN_PAGE_CELLS 65536

static part *find_table(const message *m, fault *err)
{
    part *p = part_find(m, err);
    if (p && !p->table)
        fault_format(err, GKV_E_MISMATCH, "it is not a table");
    return p && p->table ? p : NULL;
}

/* ---- Pulls ---- */

static bool send_rows(const waiter *w, frame f, const uint64_t *ids, size_t count)
{
    part *p = w->part;
    scratch *tools = &p->job->shard->tools;
    slice values;
    f.len_elems = (uint32_t)(count * p->table->dim);
    if (!slice_new(tools->pool, f.len_elems * sizeof(float), &values))
        return false;
    gkv_array which = w->asked.array;
    table_read(p->table, which, ids, count, (float *)values.data);
    bool exact = w->peer->observer || which != GKV_ARRAY_VALUE;
    rows_encode(tools, &f, &values, p->table->dim, exact ? CODEC_NONE : p->spec.pull_codec,
                p->spec.zstd && !w->peer->local);
    part_send(p, w->peer, &f, values, (packing){.copied = true});
    return true;
}

/* The answer is a copy, so it must fit the memory limit, with those that the peer has not read. */
static gkv_status check_room_to_answer(const waiter *w, fault *err)
{
    job *j = w->part->job;
    uint64_t bytes =
        w->peer->out.copied_bytes + w->rows.count * w->part->table->dim * sizeof(float);
    if (job_reserve(j, bytes, err) != GKV_OK)
        return fault_prefix(err, "pulling so many rows at once");
    job_release(j, bytes);
    return GKV_OK;
}

void table_answer_pull(const waiter *w, frame header)
{
    const part *p = w->part;
    fault why;
    if (check_room_to_answer(w, &why) != GKV_OK) {
        peer_refuse(w->peer, &w->asked, &why);
        return;
    }
    header.dtype = GKV_DTYPE_F32;
    size_t left = w->rows.count;
    for (const row_frame *c = w->rows.first; c; c = c->next) {
        for (size_t at = 0, count; at < c->count; at += count) {
            count = min_u64(c->count - at, rows_per_frame(&p->spec));
            left -= count;
            header.flags |= left == 0 ? FLAG_LAST : 0;
            w->peer->out.broken |= !send_rows(w, header, c->ids + at, count);
            header.offset += count * p->table->dim;
        }
    }
    header.flags |= FLAG_LAST;
    if (w->rows.count == 0)
        outbox_add_values(&w->peer->out, &header, (slice){0}, (packing){0});
}

/* From here on it waits as the pull of any key does. */
static gkv_status begin_pull(waiter *w, fault *err)
{
    part *p = w->part;
    if (waiter_find(p, WAIT_PULL, w->peer))
        return fault_protocol(err, "two pulls of '%s' at once", p->name);
    w->kind = WAIT_PULL;
    w->pull = (pull_request){.least = w->asked.least_version,
                             .aim = w->asked.version,
                             .patience_us = (uint64_t)fmin(w->asked.patience_us, UINT32_MAX)};
    p->job->shard->waiting_pulls++;
    return GKV_OK;
}

/* ---- Sets and deletes ---- */

static gkv_status make_room_to_set(const waiter *w, fault *err)
{
    slice ids;
    if (!slice_new(w->part->job->shard->tools.pool, w->rows.count * sizeof(uint64_t), &ids))
        return fault_no_memory(err);
    row_frames_copy_ids(&w->rows, (uint64_t *)ids.data);
    gkv_status status =
        table_make_room_for(w->part->table, (uint64_t *)ids.data, w->rows.count, false, err);
    slice_drop(&ids);
    return status;
}

static bool write_frame(table *t, gkv_array which, const row_frame *c)
{
    const float *values = (const float *)c->values.data;
    for (size_t i = 0; i < c->count; i++) {
        if (i % ROWMAP_PREFETCH_IDS == 0)
            rowmap_prefetch(&t->stored, c->ids + i, c->count - i, values ? t->dim : 0);
        if (!(values ? table_set(t, which, c->ids[i], values + i * t->dim)
                     : table_remove(t, c->ids[i])))
            return false;
    }
    return true;
}

static gkv_status write_rows(waiter *w, fault *err)
{
    part *p = w->part;
    /* The other shards count this write whatever becomes of it here, and versions must agree. */
    p->version++;
    p->batch = w->asked.batch;
    if (w->asked.type == FRAME_SET_ROWS && w->asked.array == GKV_ARRAY_VALUE)
        TRY(make_room_to_set(w, err));
    bool ok = true;
    for (const row_frame *c = w->rows.first; ok && c; c = c->next)
        ok = write_frame(p->table, w->asked.array, c);
    TRY(table_settle(p->table, ok, err));
    outbox_add(&w->peer->out, &(frame){FRAME_REPLY, .key = p->id, .version = p->version}, NULL);
    waiter_free(w);
    return GKV_OK;
}

gkv_status handle_rows(message *m, fault *err)
{
    const frame *f = m->frame;
    part *p = map_get(&m->job->parts, f->key);
    waiter *w = p ? waiter_find(p, WAIT_ROWS, m->from) : NULL;
    if (w && (f->flags & FLAG_FIRST || f->type != w->asked.type))
        return fault_protocol(err, "two operations on '%s' at once", p->name);
    if (f->flags & FLAG_FIRST) {
        if (!(p = find_table(m, err)))
            return err->status;
        if (f->array >= ARRAY_COUNT || !(row_arrays(&p->spec) >> f->array & 1))
            return fault_protocol(err, "rows of array %u, which '%s' lacks", f->array, p->name);
        if (!(w = waiter_new(WAIT_ROWS, m->from, p, f)))
            return fault_no_memory(err);
    }
    if (!w)
        return GKV_OK; /* the rest of one that has been refused */
    gkv_status status = row_frames_add(&w->rows, p, m, err);
    if (status != GKV_OK)
        p->version += status == GKV_E_MEMORY && f->type != FRAME_PULL_ROWS; /* as write_rows() */
    else if (f->flags & FLAG_LAST)
        status = f->type == FRAME_PULL_ROWS ? begin_pull(w, err) : write_rows(w, err);
    if (status != GKV_OK)
        waiter_free(w);
    access_settle(p);
    return status;
}

/* ---- Scans ---- */

gkv_status handle_scan(message *m, fault *err)
{
    const frame *f = m->frame;
    const part *p = find_table(m, err);
    if (!p)
        return err->status;
    const row_slabs *s = &p->table->stored.rows;
    size_t row_bytes = f->flags & FLAG_WANT ? p->table->dim * sizeof(float) : 0;
    uint64_t most = min_u64(f->len_elems, SCAN_PAGE_BYTES / (sizeof(uint64_t) + row_bytes));
    uint32_t first = (uint32_t)min_u64(f->offset, s->cells);
    uint64_t end = min_u64((uint64_t)first + SCAN_PAGE_CELLS, s->cells);
    scan_page page = {s->count, s->cells, first};
    for (; page.next < end && page.count < most; page.next++)
        page.count += !cell_is_free(s, (uint32_t)page.next);

    writer body = {0};
    put_scan_page(&body, &page);
    for (uint32_t cell = first; cell < page.next; cell++)
        if (!cell_is_free(s, cell))
            put_u64(&body, row_at(s, cell)->id);
    for (uint32_t cell = first; cell < page.next; cell++)
        if (!cell_is_free(s, cell))
            put_bytes(&body, row_values(row_at(s, cell)), row_bytes);
    peer_reply(m->from, f, &body);
    return GKV_OK;
}
