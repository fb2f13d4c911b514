#include "client/cli/transfer/row_set.h"

#include "client/cli/jobs/observer.h"
#include "client/cli/support/must.h"
#include "client/cli/transfer/transfer.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

#define PIECE_BYTES (4 * MIB)

static bool parse_id(const char **at, uint64_t *id)
{
    const char *start = *at + strspn(*at, " ");
    bool negative = *start == '-';
    if (!isdigit((unsigned char)start[negative]))
        return false;
    char *end;
    errno = 0;
    *id = negative ? (uint64_t)strtoll(start, &end, 10) : strtoull(start, &end, 10);
    *at = end + strspn(end, " ");
    return errno == 0;
}

gkv_status row_set_parse(invocation *call, const gkv_key_info *table, const char *text,
                         row_set *out, fault *err)
{
    *out = (row_set){table, invocation_own(call, NEW(uint64_t, strlen(text) / 2), free)};
    bool bracketed = *text == '[';
    for (const char *at = text + bracketed; parse_id(&at, &out->ids[out->count++]); at++) {
        if (strcmp(at, bracketed ? "]" : "") == 0)
            return GKV_OK;
        if (*at != ',')
            break;
    }
    return fault_set(err, GKV_E_INVALID,
                     "'%s' is a table, so it takes ids of up to 64 bits, such as 7,42, and not "
                     "'%.100s'",
                     table->name, text);
}

static int ascending(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* A row that is evicted and stored again during a scan may come twice. */
static void sort_and_merge(row_set *rows)
{
    qsort(rows->ids, rows->count, sizeof *rows->ids, ascending);
    size_t kept = 0;
    for (size_t i = 0; i < rows->count; i++)
        if (kept == 0 || rows->ids[i] != rows->ids[kept - 1])
            rows->ids[kept++] = rows->ids[i];
    rows->count = kept;
}

gkv_status row_set_scan(invocation *call, gkv *kv, const gkv_key_info *table, size_t most,
                        row_set *out, fault *err)
{
    *out = (row_set){table, .all_on_disk = most == SIZE_MAX && observer_named_checkpoint(call)};
    gkv_status status = GKV_OK;
    uint64_t cursor = 0;
    size_t room = 0;
    while (status == GKV_OK && out->count == room && room < most) {
        room = min_u64(most, max_u64(table->shape[0], room + room / 4) + 1); /* it may have grown */
        out->ids = must(reallocarray(out->ids, room, sizeof *out->ids));
        size_t got = room - out->count;
        status =
            gkv_scan_rows(kv, table->name, &cursor, out->ids + out->count, &got, GKV_NO_TENSOR);
        out->count += got;
    }
    invocation_own(call, out->ids, free);
    TRY(library(status, err));
    sort_and_merge(out);
    return GKV_OK;
}

static void free_changes(void *changes)
{
    gkv_changes_free(changes);
}

gkv_status row_set_changed(invocation *call, gkv *kv, const gkv_key_info *table, const char *since,
                           row_set *out, fault *err)
{
    gkv_changes *c;
    TRY(library(gkv_table_changes(kv, table->name, since, GKV_IDS_ONLY, &c), err));
    *out = (row_set){table, (uint64_t *)c->ids, c->count,
                     .all_on_disk = observer_named_checkpoint(call) != NULL,
                     .changes = invocation_own(call, c, free_changes)};
    return GKV_OK;
}

tensor row_set_tensor(const row_set *rows, const char *name)
{
    shape dims = {2, {rows->count, rows->table->shape[1]}};
    return tensor_of(name, element_from_dtype(GKV_DTYPE_F32), &dims);
}

static gkv_status changed(const row_set *rows, fault *err)
{
    return fault_set(err, GKV_E_BUSY,
                     "table '%s' changed while it was read: read a checkpoint (-o "
                     "checkpoint=latest), or accept rows of different rounds (--allow-torn)",
                     rows->table->name);
}

static gkv_status pull_piece(row_set *rows, gkv *kv, size_t first, gkv_tensor out, bool allow_torn,
                             fault *err)
{
    gkv_op op = {.kind = GKV_PULL_ROWS,
                 .flags = allow_torn ? GKV_ALLOW_TORN : 0,
                 .key = rows->table->name,
                 .out = out,
                 .ids = rows->ids + first,
                 .id_count = out.len / rows->table->shape[1]};
    gkv_request *request;
    TRY(transfer_explain(library(gkv_execute(kv, &op, 1, &request), err), err));
    uint64_t before = rows->version;
    rows->version = gkv_request_result(request, 0)->version;
    gkv_request_free(request);
    bool may_span_rounds = allow_torn || rows->changes;
    return first == 0 || rows->version == before || may_span_rounds ? GKV_OK : changed(rows, err);
}

/* Rows on their way to a file. */
typedef struct reading {
    row_set *rows;
    gkv *kv;
    place to;
    const char *label;
    bool allow_torn;
    size_t row_bytes;
    uint64_t cursor;
    uint64_t *ids;
    float *values;
} reading;

static gkv_status store_rows(const reading *r, size_t first, const float *values, size_t count,
                             fault *err)
{
    if (disk_write(place_after(r->to, first * r->row_bytes), values, count * r->row_bytes, err) !=
        GKV_OK)
        return fault_prefix(err, "%s", r->label);
    return GKV_OK;
}

static gkv_status read_by_id(reading *r, size_t first, size_t count, fault *err)
{
    gkv_tensor out = GKV_F32(r->values, count * r->rows->table->shape[1]);
    TRY(pull_piece(r->rows, r->kv, first, out, r->allow_torn, err));
    return store_rows(r, first, r->values, count, err);
}

/* A server finds rows in a checkpoint by a pass over the table, so all of them are read in the
 * order that it has them in. */
static gkv_status read_as_stored(reading *r, size_t count, fault *err)
{
    row_set *rows = r->rows;
    size_t dim = rows->table->shape[1], got = count;
    rows->version = rows->table->version;
    if (count == 0)
        return GKV_OK;
    TRY(library(gkv_scan_rows(r->kv, rows->table->name, &r->cursor, r->ids, &got,
                              GKV_F32(r->values, count * dim)),
                err));
    for (size_t i = 0; i < got; i++) {
        const uint64_t *id = bsearch(&r->ids[i], rows->ids, rows->count, sizeof *id, ascending);
        if (!id)
            return changed(rows, err);
        TRY(store_rows(r, (size_t)(id - rows->ids), r->values + i * dim, 1, err));
    }
    return got == count ? GKV_OK : changed(rows, err);
}

gkv_status row_set_read(row_set *rows, gkv *kv, place to, bool allow_torn, const char *label,
                        fault *err)
{
    size_t dim = rows->table->shape[1], first = 0;
    reading r = {rows, kv, to, label, allow_torn, dim * sizeof(float)};
    size_t most = min_u64(rows->count, PIECE_BYTES / (sizeof(uint64_t) + r.row_bytes));
    r.ids = NEW(uint64_t, most);
    r.values = NEW(float, (most * dim));
    progress bar = progress_start("reading", rows->count * r.row_bytes);
    gkv_status status;
    do {
        size_t count = min_u64(most, rows->count - first);
        status =
            rows->all_on_disk ? read_as_stored(&r, count, err) : read_by_id(&r, first, count, err);
        progress_add(&bar, count * r.row_bytes);
        first += count;
    } while (status == GKV_OK && first < rows->count);
    progress_end(&bar);
    free(r.ids);
    free(r.values);
    return status;
}

/* The count also tells of a round that had reached only some shards when the scan began. */
gkv_status row_set_check_whole(const row_set *rows, gkv *kv, fault *err)
{
    gkv_list *list;
    TRY(library(gkv_stat(kv, rows->table->name, false, &list), err));
    const gkv_key_info *now = gkv_list_key(list, 0);
    bool same = now->is_table && now->version == rows->table->version &&
                now->version == rows->version && now->shape[0] == rows->count;
    gkv_list_free(list);
    return same ? GKV_OK : changed(rows, err);
}
