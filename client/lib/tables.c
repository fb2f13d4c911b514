/* Scanning a table. */
#include "client/lib/tables.h"

#include "wire/rows.h"

#include <inttypes.h>
#include <string.h>

gkv_status await_table(gkv *kv, const char *table)
{
    return gkv_pull_rows(kv, table, NULL, 0, GKV_F32(NULL, 0));
}

gkv_status look_up_table(gkv *kv, const char *table, part_info *info, fault *err)
{
    TRY(look_up_key(kv, table, info, err));
    return info->spec.dim ? GKV_OK
                          : fault_set(err, GKV_E_MISMATCH, "it is a dense tensor, and not a table");
}

/* A cursor is a shard in its upper half, and a cell of that shard in its lower half. The caller's
 * also counts the reconnections, in its top bits, since a restart moves rows to other cells. */
enum { RECONNECTIONS_SHIFT = 53 };

typedef struct scan {
    uint64_t cursor;
    uint64_t *ids;
    float *rows; /* NULL if only the ids are wanted */
    size_t dim, capacity, count;
} scan;

static gkv_status take_page(scan *s, reader *reply, fault *err)
{
    scan_page page;
    get_scan_page(reply, &page);
    size_t id_bytes = page.count * sizeof *s->ids, row_bytes = page.count * s->dim * sizeof(float);
    const void *ids = get_bytes(reply, id_bytes), *rows = get_bytes(reply, s->rows ? row_bytes : 0);
    bool ended = page.next >= page.cells;
    reply->failed |= page.count > s->capacity - s->count || page.cells > UINT32_MAX ||
                     (!ended && page.next <= (uint32_t)s->cursor);
    TRY(check_read(reply, "page of rows", err));
    memcpy(s->ids + s->count, ids, id_bytes);
    if (s->rows)
        memcpy(s->rows + s->count * s->dim, rows, row_bytes);
    s->count += page.count;
    s->cursor = ended ? (s->cursor | UINT32_MAX) + 1 : s->cursor >> 32 << 32 | page.next;
    return GKV_OK;
}

static gkv_status scan_table(gkv *kv, const char *table, scan *s, gkv_tensor rows, fault *err)
{
    part_info info;
    TRY(look_up_table(kv, table, &info, err));
    s->dim = (size_t)info.spec.dim;
    if (rows.dtype && (rows.dtype != GKV_DTYPE_F32 || !rows.data || rows.len % s->dim != 0 ||
                       rows.len / s->dim != s->capacity))
        return fault_set(err, GKV_E_MISMATCH,
                         "a scan of %zu rows needs %zu elements of f32 for each", s->capacity,
                         s->dim);
    while (s->count < s->capacity && s->cursor >> 32 < shard_count(kv)) {
        frame f = {FRAME_SCAN,
                   .flags = s->rows ? FLAG_WANT : 0,
                   .len_elems = (uint32_t)min_u64(s->capacity - s->count, UINT32_MAX),
                   .key = key_id(table),
                   .offset = (uint32_t)s->cursor,
                   .birth = info.birth};
        writer answer;
        TRY(call_shard(kv, (uint32_t)(s->cursor >> 32), f, NULL, &answer, err));
        reader reply = reader_of(answer.data, answer.len);
        gkv_status status = take_page(s, &reply, err);
        writer_fini(&answer);
        TRY(status);
    }
    return GKV_OK;
}

gkv_status gkv_scan_rows(gkv *kv, const char *table, uint64_t *cursor, uint64_t *ids, size_t *count,
                         gkv_tensor rows)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    if (!cursor || !ids || !count || *count == 0)
        return fault_set(err, GKV_E_INVALID, "a scan needs a cursor, and room for at least one id");
    scan s = {.cursor = *cursor % (1ULL << RECONNECTIONS_SHIFT),
              .rows = rows.dtype ? rows.data : NULL,
              .capacity = *count};
    s.ids = ids;
    *count = 0;
    TRY(await_table(kv, table));
    uint64_t reconnections = (uint64_t)kv->reconnection.count << RECONNECTIONS_SHIFT;
    if (*cursor && *cursor != (reconnections | s.cursor))
        return fault_set(
            err, GKV_E_LOST,
            "key '%s': the observer has reconnected since this scan began: start it again", table);
    if (scan_table(kv, table, &s, rows, err) != GKV_OK)
        return fault_prefix(err, "key '%s'", table);
    *cursor = reconnections | s.cursor;
    *count = s.count;
    return GKV_OK;
}
