#include "store/view.h"

#include "store/rowblocks.h"

#include <stdlib.h>
#include <string.h>

typedef struct extents {
    extent *at;
    size_t count;
} extents;

static extents extents_of(const draft *d, gkv_array which)
{
    return (extents){(extent *)d->extents[which].data, d->extents[which].len / sizeof(extent)};
}

static int by_first(const void *a, const void *b)
{
    uint64_t x = ((const extent *)a)->first, y = ((const extent *)b)->first;
    return (x > y) - (x < y);
}

gkv_status view_prepare(file_view *v, fault *err)
{
    LIST_EACH (draft, d, &v->index.drafts, link)
        for (int i = 0; i < ARRAY_COUNT; i++)
            if (extents_of(d, i).count > 1)
                qsort(d->extents[i].data, extents_of(d, i).count, sizeof(extent), by_first);
    v->session.file.room = malloc(2 * BLOCK_MAX_BYTES);
    return v->session.file.room ? session_init(&v->session, err) : fault_no_memory(err);
}

void view_free(file_view *v)
{
    if (!v)
        return;
    v->session.file.stream = NULL;
    session_fini(&v->session);
    assembly_fini(&v->index);
    free(v);
}

/* The last that begins no later. There is at least one. */
static const extent *find_extent(extents all, uint64_t at)
{
    size_t low = 0, high = all.count;
    while (high - low > 1)
        *(all.at[(low + high) / 2].first <= at ? &low : &high) = (low + high) / 2;
    return &all.at[low];
}

static gkv_status go_to(file_view *v, const extent *x, fault *err)
{
    block_file *f = &v->session.file;
    seat writer_seat = v->writers;
    writer_seat.lane = x->file;
    if (f->stream != v->index.streams[x->file])
        text_copy(f->path, sizeof f->path, file_path(v->directory.text, writer_seat).text);
    f->stream = v->index.streams[x->file];
    return block_seek(f, x->place, err);
}

/* Appends what the block has of the elements from `*at` to `end`. */
static gkv_status take_values(disk_request *e, const draft *d, uint64_t *at, uint64_t end)
{
    session *s = &e->view->session;
    value_block b;
    const uint8_t *values;
    TRY(value_block_describe(s, &b, &e->error));
    if (b.which != e->fetch.which || *at < b.first || *at >= b.first + b.len)
        return block_damaged(&s->file, "values are missing", &e->error);
    TRY(value_block_values(s, &b, d->dtype, &values, &e->error));
    size_t size = dtype_size(array_dtype(b.which, d->dtype)),
           len = min_u64(end, b.first + b.len) - *at;
    put_bytes(&e->data, values + (*at - b.first) * size, len * size);
    *at += len;
    return GKV_OK;
}

static gkv_status describe_rows(disk_request *e, const draft *d, row_block *b)
{
    block_file *f = &e->view->session.file;
    TRY(row_block_describe(f, b, &e->error));
    return b->row_bytes == d->row_width * sizeof(float)
               ? GKV_OK
               : block_damaged(f, "rows do not fit their table", &e->error);
}

/* The same for a table's cells. */
static gkv_status take_cells(disk_request *e, const draft *d, const extent *x, uint64_t *at,
                             uint64_t end)
{
    const seat *here = &e->view->seat;
    row_block b;
    const uint8_t *rows = NULL;
    TRY(describe_rows(e, d, &b));
    if (e->fetch.floats > 0)
        TRY(block_data(&e->view->session.file, &rows, &e->error));
    uint64_t before = *at, cell = x->first;
    for (size_t i = 0; i < b.count && *at < end; i++) {
        uint64_t id = get_u64(&b.ids);
        if (row_lane(id, here->lanes) != here->lane || cell++ < *at)
            continue;
        put_u64(&e->ids, id);
        if (rows)
            put_bytes(&e->data, rows + i * b.row_bytes, e->fetch.floats * sizeof(float));
        ++*at;
    }
    return *at > before ? GKV_OK
                        : block_damaged(&e->view->session.file, "rows are missing", &e->error);
}

static gkv_status fetch_run(disk_request *e, const draft *d)
{
    extents all = extents_of(d, e->fetch.which);
    for (uint64_t at = e->fetch.first, end = at + e->fetch.count; at < end;) {
        if (all.count == 0)
            return fault_set(&e->error, GKV_E_DATA, "the checkpoint lacks some of it");
        const extent *x = find_extent(all, at);
        TRY(go_to(e->view, x, &e->error));
        TRY(e->kind == DISK_FETCH_VALUES ? take_values(e, d, &at, end)
                                         : take_cells(e, d, x, &at, end));
    }
    return GKV_OK;
}

/* `wanted` has the place in the answer of each id that has not been found. */
static gkv_status take_wanted(disk_request *e, const draft *d, map *wanted)
{
    row_block b;
    const uint8_t *rows = NULL;
    TRY(describe_rows(e, d, &b));
    for (size_t i = 0; i < b.count; i++) {
        uint64_t id = get_u64(&b.ids);
        float *answer = map_get(wanted, id);
        if (!answer)
            continue;
        if (!rows)
            TRY(block_data(&e->view->session.file, &rows, &e->error));
        *answer = 1;
        memcpy(answer + 1, rows + i * b.row_bytes, b.row_bytes);
        map_remove(wanted, id);
    }
    return GKV_OK;
}

static gkv_status search_rows(disk_request *e, draft *d, map *wanted)
{
    extents all = extents_of(d, GKV_ARRAY_VALUE);
    size_t first = d->last_hit;
    for (size_t n = 0; n < all.count && wanted->count > 0; n++) {
        d->last_hit = (first + n) % all.count;
        TRY(go_to(e->view, &all.at[d->last_hit], &e->error));
        TRY(take_wanted(e, d, wanted));
    }
    return GKV_OK;
}

static gkv_status fetch_rows(disk_request *e, draft *d)
{
    const uint64_t *ids = (const uint64_t *)e->ids.data;
    size_t count = e->ids.len / sizeof *ids, floats = 1 + d->row_width;
    if (count == 0)
        return GKV_OK;
    if (!writer_grow(&e->data, count * floats * sizeof(float)))
        return fault_no_memory(&e->error);
    e->data.len = count * floats * sizeof(float);
    float *answers = memset(e->data.data, 0, e->data.len);
    map wanted = {0}, first = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = map_get(&first, ids[i]) || (map_put(&first, ids[i], answers + i * floats) &&
                                         map_put(&wanted, ids[i], answers + i * floats));
    gkv_status status = ok ? search_rows(e, d, &wanted) : fault_no_memory(&e->error);
    for (size_t i = 0; ok && first.count < count && i < count; i++) /* ids that repeat */
        memmove(answers + i * floats, map_get(&first, ids[i]), floats * sizeof(float));
    map_fini(&wanted);
    map_fini(&first);
    return status;
}

gkv_status view_fetch(disk_request *e)
{
    draft *d = map_get(&e->view->index.by_id, e->fetch.key);
    if (!d)
        return fault_set(&e->error, GKV_E_NOT_FOUND, "the checkpoint has no such key");
    e->view->session.file.progress_us = &e->progress_us;
    TRY(e->kind == DISK_FETCH_ROWS ? fetch_rows(e, d) : fetch_run(e, d));
    return e->data.failed || e->ids.failed ? fault_no_memory(&e->error) : GKV_OK;
}
