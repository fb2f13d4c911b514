#include "shard/view.h"

#include "shard/access.h"
#include "shard/disk_requests.h"
#include "shard/inspect.h"
#include "wire/rows.h"

#include <string.h>

#define PIECE_BYTES (4 * MIB)
#define PIECE_PAGES 4

/* ---- The files ---- */

gkv_status view_prepare_request(disk_request *e, fault *err)
{
    e->kind = DISK_OPEN_VIEW;
    e->closing = disk_request_new(e->owner, DISK_CLOSE_VIEW, &e->seat, e->generation);
    if (e->closing)
        return GKV_OK;
    disk_request_free(e);
    return fault_no_memory(err);
}

void view_close(job *j)
{
    if (j->viewing.closing)
        disk_request_send(j->viewing.closing, NULL);
    j->viewing.closing = NULL;
}

void view_keep(disk_request *e)
{
    job *j = e->owner;
    if (!e->view) {
        disk_request_free(e->closing);
        return;
    }
    fault why;
    fault_format(&why, GKV_E_NOT_FOUND, "another checkpoint has been opened");
    parts_remove(&j->keys, &why);
    view_close(j);
    e->closing->view = e->view;
    j->viewing.closing = e->closing;
    if (!e->asker)
        view_close(j);
}

/* ---- What each kind of question needs next, and does with it ---- */

typedef struct question {
    void (*plan)(waiter *w, disk_request *e);
    bool (*answer)(waiter *w, const disk_request *e); /* true when all is answered */
} question;

static size_t dim_of(const waiter *w)
{
    return (size_t)w->part->data->spec.dim;
}

static void plan_values(waiter *w, disk_request *e)
{
    const stored *data = w->part->data;
    uint64_t at = w->asked.offset + w->progress.done - data->first;
    uint64_t end =
        min_u64(page_start(at) + PIECE_PAGES * (uint64_t)PAGE_ELEMS, w->pull.end - data->first);
    e->kind = DISK_FETCH_VALUES;
    e->fetch = (fetch){data->id, w->asked.array, data->first + at, end - at};
}

static bool answer_values(waiter *w, const disk_request *e)
{
    const stored *data = w->part->data;
    uint64_t at = e->fetch.first - data->first, end = at + e->fetch.count;
    const uint8_t *from = e->data.data;
    frame f = pull_header(w);
    f.dtype = (uint8_t)data->arrays[e->fetch.which].dtype;
    do {
        f.offset = data->first + at;
        f.len_elems = (uint32_t)(page_end(at, end) - at);
        at += f.len_elems;
        f.flags |= data->first + at == w->pull.end ? FLAG_LAST : 0;
        slice values;
        w->peer->out.broken |= !slice_copy(w->peer->shard->tools.pool, from,
                                           f.len_elems * dtype_size(f.dtype), &values);
        from = values.len ? from + values.len : from;
        part_send(w->part, w->peer, &f, values, (packing){.zstd = data->spec.zstd});
    } while (at < end);
    w->progress.done += e->fetch.count;
    return f.flags & FLAG_LAST;
}

static size_t floats_fetched(const waiter *w)
{
    return 1 + w->part->data->table->sets[ROWS_STORED].rows.width;
}

static void plan_rows(waiter *w, disk_request *e)
{
    enum { SEARCH_BYTES_PER_ID = 128 };
    size_t most = ceil_div(PIECE_BYTES, floats_fetched(w) * sizeof(float) + SEARCH_BYTES_PER_ID);
    e->kind = DISK_FETCH_ROWS;
    e->fetch = (fetch){w->part->id, .first = w->progress.done};
    for (row_progress *at = &w->progress; at->frame && e->fetch.count < most;) {
        const uint64_t *ids = at->frame->ids + at->in_frame;
        size_t count = row_progress_take(at, most - e->fetch.count);
        put_bytes(&e->ids, ids, count * sizeof *ids);
        e->fetch.count += count;
    }
}

static bool answer_rows(waiter *w, const disk_request *e)
{
    const uint64_t *ids = (const uint64_t *)e->ids.data;
    size_t dim = dim_of(w), i = 0;
    frame f = pull_header(w);
    f.dtype = GKV_DTYPE_F32;
    do {
        size_t count = min_u64(e->fetch.count - i, rows_per_frame(&w->part->data->spec));
        f.offset = (e->fetch.first + i) * dim;
        f.len_elems = (uint32_t)(count * dim);
        slice values;
        if (!slice_new(w->peer->shard->tools.pool, f.len_elems * sizeof(float), &values)) {
            w->peer->out.broken = true;
            return true;
        }
        for (float *out = (float *)values.data; count-- > 0; out += dim, i++) {
            const float *found = (const float *)e->data.data + i * floats_fetched(w);
            table_read_row(w->part->data->table, w->asked.array, ids[i], *found ? found + 1 : NULL,
                           out);
        }
        f.flags |= i == e->fetch.count && !w->progress.frame ? FLAG_LAST : 0;
        part_send(w->part, w->peer, &f, values, (packing){0});
    } while (i < e->fetch.count);
    return f.flags & FLAG_LAST;
}

static void plan_cells(waiter *w, disk_request *e, uint64_t first, uint64_t end, size_t floats)
{
    uint64_t rows = stored_rows(w->part->data);
    e->kind = DISK_FETCH_CELLS;
    e->fetch = (fetch){w->part->id, .first = min_u64(first, rows), .floats = floats};
    e->fetch.count = min_u64(end, rows) - e->fetch.first;
}

static void plan_scan(waiter *w, disk_request *e)
{
    size_t floats = w->asked.flags & FLAG_WANT ? dim_of(w) : 0;
    uint64_t first = min_u64(w->asked.offset, UINT32_MAX);
    plan_cells(w, e, first, first + scan_page_rows(&w->asked, floats * sizeof(float)), floats);
}

static bool answer_scan(waiter *w, const disk_request *e)
{
    uint64_t rows = stored_rows(w->part->data);
    writer body = {0};
    put_scan_page(
        &body, &(scan_page){rows, rows, e->fetch.first + e->fetch.count, (uint32_t)e->fetch.count});
    put_bytes(&body, e->ids.data, e->ids.len);
    put_bytes(&body, e->data.data, e->data.len);
    peer_reply(w->peer, &w->asked, &body);
    return true;
}

static void plan_summary(waiter *w, disk_request *e)
{
    uint64_t first = w->asked.offset, len = w->asked.len_elems;
    e->kind = DISK_FETCH_VALUES;
    e->fetch = (fetch){w->part->id, GKV_ARRAY_VALUE, first, len};
    if (dim_of(w))
        plan_cells(w, e, ceil_div(first, dim_of(w)), ceil_div(first + len, dim_of(w)), dim_of(w));
}

static bool answer_summary(waiter *w, const disk_request *e)
{
    tally t = {w->part->data->spec.dtype, w->asked.flags & FLAG_WANT, w->histogram.min,
               w->histogram.max};
    size_t len = e->data.len / dtype_size(t.dtype), step = dim_of(w) ? dim_of(w) : PAGE_ELEMS;
    for (size_t at = 0; at < len; at += step) /* in the pieces that it would have in memory */
        tally_values(&t, e->data.data + at * dtype_size(t.dtype), min_u64(step, len - at));
    tally_send(&t, w->peer, &w->asked);
    return true;
}

static question question_of(const waiter *w)
{
    switch (w->asked.type) {
    case FRAME_PULL:
        return (question){plan_values, answer_values};
    case FRAME_PULL_ROWS:
        return (question){plan_rows, answer_rows};
    case FRAME_SCAN:
        return (question){plan_scan, answer_scan};
    default:
        return (question){plan_summary, answer_summary};
    }
}

/* ---- The queue ---- */

static waiter *first_in_queue(const job *j)
{
    return LIST_HEAD_OF(&j->viewing.queue, waiter, chore.link);
}

/* The refusal must not pass the values that have been sent. */
static void refuse(waiter *w, const fault *why)
{
    writer body = {0};
    slice payload = {0};
    put_fault(&body, why);
    w->peer->out.broken |=
        body.failed || !slice_copy(w->peer->shard->tools.pool, body.data, body.len, &payload);
    writer_fini(&body);
    frame f = {FRAME_REFUSAL, .key = w->asked.key, .call = w->asked.call,
               .priority = w->asked.priority};
    outbox_add_values(&w->peer->out, &f, payload, (packing){0});
    waiter_free(w);
}

static void after_fetching(disk_request *e)
{
    job *j = e->owner;
    waiter *w = first_in_queue(j);
    j->viewing.fetching = false;
    if (w && w->progress.fetching) {
        w->progress.fetching = false;
        if (e->error.status != GKV_OK)
            refuse(w, &e->error);
        else if (question_of(w).answer(w, e))
            waiter_free(w);
    }
    view_serve(j);
}

void view_serve(job *j)
{
    waiter *w = first_in_queue(j);
    if (!w || j->viewing.fetching || w->peer->out.value_bytes > PIECE_BYTES / 2 ||
        !j->viewing.closing)
        return;
    disk_request *e = disk_request_new(j, DISK_WAIT, &w->peer->seat, (generation){0});
    if (e)
        question_of(w).plan(w, e);
    if (!e || e->ids.failed) {
        if (e)
            disk_request_free(e);
        w->peer->out.broken = true;
        w->peer->out.wake(w->peer->out.wake_arg);
        return;
    }
    e->view = j->viewing.closing->view;
    w->progress.fetching = j->viewing.fetching = true;
    disk_request_send(e, after_fetching);
}

static void enqueue(waiter *w)
{
    waiter_become(w, WAIT_TURN);
    w->progress = (row_progress){w->rows.first};
    list_append(&w->part->job->viewing.queue, &w->chore.link);
    view_serve(w->part->job);
}

static void answer_pull(waiter *w)
{
    const stored *data = w->part->data;
    bool fits = (w->asked.type == FRAME_PULL_ROWS) == (data->table != NULL);
    fault why;
    if (fits && (data->table || data->filed.arrays >> w->asked.array & 1))
        enqueue(w);
    else if (fault_set(&why, GKV_E_DATA, "it has no array %u", w->asked.array))
        refuse(w, &why);
}

const part_kind filed_kind = {.answer_pull = answer_pull};

gkv_status view_scan(message *m, part *p, fault *err)
{
    waiter *w = waiter_new(WAIT_TURN, m->from, p, m->frame);
    if (!w)
        return fault_no_memory(err);
    enqueue(w);
    return GKV_OK;
}

gkv_status view_summarize(message *m, part *p, double min, double max, fault *err)
{
    waiter *w = waiter_new(WAIT_TURN, m->from, p, m->frame);
    if (!w)
        return fault_no_memory(err);
    w->histogram.min = min;
    w->histogram.max = max;
    enqueue(w);
    return GKV_OK;
}
