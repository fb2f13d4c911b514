#include "shard/rows.h"

#include "shard/access.h"
#include "shard/close.h"
#include "shard/pile.h"
#include "shard/pin.h"
#include "shard/view.h"
#include "wire/rows.h"

#include <math.h>

#define SCAN_PAGE_CELLS 65536

part *rows_find_table(const message *m, fault *err)
{
    part *p = part_find(m, err);
    if (p && !p->data->table)
        fault_format(err, GKV_E_MISMATCH, "it is not a table");
    return p && p->data->table ? p : NULL;
}

/* Its id counts the calendar's microseconds, so that it does not repeat after a restart. */
void rows_keep_journal(part *p)
{
    shard *s = p->job->shard;
    s->last_journal = max_u64(s->last_journal + 1, s->clock_origin_us + s->now_us);
    slot_keep_journal(&p->job->slot, p->data, s->last_journal);
}

gkv_status rows_evict(part *p, uint64_t round, fault *err)
{
    const seat *at = &p->job->slot.seat;
    if (table_overflows(p->data->table, at, round))
        TRY(part_apply(p, (change){CHANGE_EVICT, .eviction = {STEP_ELEMS / ID_ELEMS, round}}, err));
    return table_overflows(p->data->table, at, round) ? GKV_E_PENDING : GKV_OK;
}

static gkv_status evict_some(chore *c, fault *err)
{
    return rows_evict(CONTAINER_OF(c, part, eviction), 0, err);
}

gkv_status rows_begin_eviction(part *p, fault *err)
{
    p->eviction.step = evict_some;
    return list_empty(&p->eviction.link) ? chore_start(p->job, &p->eviction, err) : GKV_OK;
}

gkv_status rows_bound(part *p, int64_t max_rows, fault *err)
{
    TRY(part_apply(p, (change){CHANGE_BOUND, .max_rows = max_rows}, err));
    return rows_begin_eviction(p, err);
}

static void start_chore(waiter *w, gkv_status (*step)(chore *c, fault *err))
{
    waiter_become(w, WAIT_TURN);
    w->progress = (row_progress){w->rows.first};
    w->chore.step = step;
    fault unused;
    chore_start(w->part->job, &w->chore, &unused);
}

/* ---- Pulls ---- */

static bool read_rows(const waiter *w, frame *f, const uint64_t *ids, size_t count, slice *values)
{
    part *p = w->part;
    scratch *tools = &p->job->shard->tools;
    f->len_elems = (uint32_t)(count * p->data->table->dim);
    if (!slice_new(tools->pool, f->len_elems * sizeof(float), values))
        return false;
    gkv_array which = w->asked.array;
    table_read(p->data->table, which, ids, count, (float *)values->data);
    bool exact = w->peer->observer || which != GKV_ARRAY_VALUE;
    rows_encode(tools, f, values, p->data->table->dim,
                exact ? CODEC_NONE : p->data->spec.pull_codec,
                p->data->spec.zstd && !w->peer->traits.plain);
    return true;
}

/* Only the rows that the asker does not hold yet, after their positions. */
static bool read_changed_rows(const waiter *w, frame *f, const uint64_t *ids, size_t count,
                              slice *payload)
{
    const table *t = w->part->data->table;
    pool *from = w->part->job->shard->tools.pool;
    buffer *room = pool_take(from, count * (sizeof *ids + sizeof(uint32_t)));
    if (!room)
        return false;
    uint64_t *picked = (uint64_t *)room->data;
    uint32_t *positions = (uint32_t *)(picked + count);
    count = table_pick_changed(t, w->asked.held_version, ids, count, (uint32_t)(f->offset / t->dim),
                               picked, positions);
    f->flags |= FLAG_DELTA;
    slice values = {0};
    size_t bytes = count * sizeof *positions;
    bool ok = count == 0 || (read_rows(w, f, picked, count, &values) &&
                             slice_new(from, bytes + values.len, payload));
    if (ok && count > 0) {
        memcpy(payload->data, positions, bytes);
        memcpy(payload->data + bytes, values.data, values.len);
    }
    slice_drop(&values);
    buffer_unref(room);
    return ok;
}

static bool send_rows(const waiter *w, frame f, const uint64_t *ids, size_t count)
{
    slice payload = {0};
    if (!(w->asked.flags & FLAG_BASE ? read_changed_rows : read_rows)(w, &f, ids, count, &payload))
        return false;
    if (f.len_elems > 0 || f.flags & FLAG_LAST)
        pin_add(w->answer, &f, payload, (packing){0});
    return true;
}

static gkv_status answer_some(chore *c, fault *err)
{
    waiter *w = CONTAINER_OF(c, waiter, chore);
    row_progress *at = &w->progress;
    size_t dim = w->part->data->table->dim;
    uint64_t bytes = w->rows.count * dim * sizeof(float) + KIB;
    if (!w->answer && pin_new(w->peer, w->part, &w->asked, bytes, &w->answer, err) != GKV_OK) {
        fault_prefix(err, "pulling so many rows at once");
        peer_refuse(w->peer, &w->asked, err);
        waiter_free(w);
        return GKV_OK;
    }
    frame f = pull_header(w);
    f.dtype = GKV_DTYPE_F32;
    for (uint64_t effort = 0; at->frame;) {
        if (effort >= STEP_ELEMS)
            return GKV_E_PENDING;
        const uint64_t *ids = at->frame->ids + at->in_frame;
        f.offset = at->done * dim;
        size_t count = row_progress_take(at, rows_per_frame(&w->part->data->spec));
        f.flags |= at->frame ? 0 : FLAG_LAST;
        w->peer->out.broken |= !send_rows(w, f, ids, count);
        effort += count * (ID_ELEMS + dim);
    }
    f.flags |= FLAG_LAST;
    if (w->rows.count == 0)
        pin_add(w->answer, &f, (slice){0}, (packing){0});
    pin_finish(w->answer, pull_header(w));
    w->answer = NULL;
    waiter_free(w);
    return GKV_OK;
}

static void answer_pull(waiter *w)
{
    if (w->asked.flags & FLAG_BASE)
        rows_keep_journal(w->part);
    start_chore(w, answer_some);
}

/* From here on it waits as the pull of any key does. */
static gkv_status begin_pull(waiter *w, fault *err)
{
    part *p = w->part;
    if (waiter_find(p, WAIT_PULL, w->peer))
        return fault_protocol(err, "two pulls of '%s' at once", p->name);
    waiter_become(w, WAIT_PULL);
    w->pull = (pull_request){.least = w->asked.flags & FLAG_BASE ? 0 : w->asked.least_version,
                             .aim = w->asked.version,
                             .patience_us = (uint64_t)fmin(w->asked.patience_us, UINT32_MAX)};
    return GKV_OK;
}

/* ---- Sets and deletes ---- */

static gkv_status reserve_some(waiter *w, fault *err)
{
    part *p = w->part;
    row_progress *at = &w->progress;
    bool adds = w->asked.type == FRAME_SET_ROWS && w->asked.array == GKV_ARRAY_VALUE &&
                !table_has_room(p->data->table, w->rows.count, false);
    for (uint64_t until = at->done + STEP_ELEMS / ID_ELEMS; adds && at->frame;) {
        if (at->done >= until)
            return GKV_E_PENDING;
        const uint64_t *ids = at->frame->ids;
        table_count_new(p->data->table, ids, row_progress_take(at, SIZE_MAX), false, &at->more);
    }
    TRY(slot_reserve_rows(&p->job->slot, p->data, at->more, err));
    *at = (row_progress){w->rows.first, .writing = true};
    return GKV_OK;
}

static gkv_status write_frames(waiter *w, fault *err)
{
    row_progress *at = &w->progress;
    change_kind kind = w->asked.type == FRAME_SET_ROWS ? CHANGE_SET_ROWS : CHANGE_DELETE_ROWS;
    if (!at->writing)
        TRY(reserve_some(w, err));
    for (uint64_t effort = 0; at->frame;) {
        if (effort >= STEP_ELEMS)
            return GKV_E_PENDING;
        const row_frame *c = at->frame;
        row_batch b = {c->ids, row_progress_take(at, SIZE_MAX), w->asked.array,
                       (const float *)c->values.data};
        TRY(part_apply(w->part, (change){kind, .rows = &b}, err));
        effort += b.count * (ID_ELEMS + w->part->data->table->dim);
    }
    return rows_evict(w->part, 0, err);
}

static gkv_status write_some(chore *c, fault *err)
{
    waiter *w = CONTAINER_OF(c, waiter, chore);
    part *p = w->part;
    gkv_status status = write_frames(w, err);
    if (status == GKV_E_PENDING)
        return status;
    w->progress.writing = false;
    /* The other shards count this write whatever becomes of it here, and versions must agree. */
    part_note(p, (change){CHANGE_COUNT, .counts.version = 1});
    part_note(p, (change){CHANGE_TAG, .batch = w->asked.batch});
    p->written_by = w->peer->write.serial;
    frame reply = {FRAME_REPLY, .key = p->id, .version = p->data->version};
    if (status == GKV_OK)
        outbox_add(&w->peer->out, &reply, NULL);
    else
        peer_refuse(w->peer, &w->asked, err);
    p->job->stats.refused_requests += status != GKV_OK;
    waiter_free(w);
    access_settle(p);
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
        if (!(p = rows_find_table(m, err)))
            return err->status;
        if (f->array > GKV_ARRAY_LAST_PUSH || !(row_arrays(&p->data->spec) >> f->array & 1))
            return fault_protocol(err, "rows of array %u, which '%s' lacks", f->array, p->name);
        if (!(w = waiter_new(WAIT_ROWS, m->from, p, f)))
            return fault_no_memory(err);
    }
    if (!w)
        return GKV_OK; /* the rest of one that has been refused */
    gkv_status status = row_frames_add(&w->rows, p, m, err);
    bool whole = status == GKV_OK && f->flags & FLAG_LAST, writes = f->type != FRAME_PULL_ROWS;
    if (whole && writes) {
        start_chore(w, write_some);
        return GKV_OK;
    }
    if (whole)
        status = begin_pull(w, err);
    if (status == GKV_E_MEMORY && writes) /* as in write_some() */
        part_note(p, (change){CHANGE_COUNT, .counts.version = 1});
    if (status != GKV_OK)
        waiter_free(w);
    if (whole || status != GKV_OK)
        access_settle(p);
    return status;
}

/* ---- Rounds ---- */

static gkv_status take_rows(open_round *r, contribution *s, message *m, fault *err)
{
    TRY(row_frames_add(&s->rows, r->part, m, err));
    s->done = m->frame->flags & FLAG_LAST;
    return GKV_OK;
}

/* The part has no elements, so its one range is empty, and only counts and answers. */
static gkv_status close_rows(open_round *r, fault *err)
{
    if (!r->skipped)
        TRY(pile_apply(r, r->contributions, r->size, r->part->data->steps + 1, err));
    return close_ranges(r, err);
}

const part_kind table_kind = {.push_type = FRAME_PUSH_ROWS,
                              .take = take_rows,
                              .close = close_rows,
                              .answer_pull = answer_pull};

/* ---- Scans ---- */

gkv_status handle_scan(message *m, fault *err)
{
    const frame *f = m->frame;
    part *p = rows_find_table(m, err);
    if (!p)
        return err->status;
    if (p->data->filed.arrays)
        return view_scan(m, p, err);
    const row_slabs *s = &p->data->table->sets[ROWS_STORED].rows;
    size_t row_bytes = f->flags & FLAG_WANT ? p->data->table->dim * sizeof(float) : 0;
    uint64_t most = scan_page_rows(f, row_bytes);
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
