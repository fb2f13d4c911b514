#include "client/cli/dump/rows.h"

#include "client/cli/support/must.h"

#define BATCH_BYTES (4 * MIB)

static gkv_status scan(gkv *kv, const tensor *ids, uint64_t *batch, progress *bar, fault *err)
{
    uint64_t cursor = 0;
    for (uint64_t done = 0; done < ids->len;) {
        size_t count = min_u64(ids->len - done, BATCH_BYTES / sizeof *batch);
        TRY(library(gkv_scan_rows(kv, ids->name, &cursor, batch, &count, GKV_NO_TENSOR), err));
        if (count == 0)
            return fault_set(err, GKV_E_BUSY, "table '%s' has lost rows meanwhile", ids->name);
        TRY(disk_write(place_after(ids->data, done * sizeof *batch), batch, count * sizeof *batch,
                       err));
        progress_add(bar, count * sizeof *batch);
        done += count;
    }
    return GKV_OK;
}

gkv_status rows_scan_ids(gkv *kv, const tensor *ids, progress *bar, fault *err)
{
    uint64_t *batch = must(malloc(BATCH_BYTES));
    gkv_status status = scan(kv, ids, batch, bar, err);
    free(batch);
    return status;
}

static gkv_status move_batch(gkv *kv, gkv_op op, place at, gkv_tensor values, fault *err)
{
    size_t bytes = values.len * sizeof(float);
    if (op.kind == GKV_SET_ROWS) {
        op.in = values;
        TRY(disk_read(at, values.data, bytes, err));
        return library(gkv_execute(kv, &op, 1, NULL), err);
    }
    op.out = values;
    TRY(library(gkv_execute(kv, &op, 1, NULL), err));
    return disk_write(at, values.data, bytes, err);
}

gkv_status rows_move(gkv *kv, gkv_op_kind kind, gkv_array array, const tensor *ids,
                     const tensor *rows, progress *bar, fault *err)
{
    size_t dim = rows->shape.dims[1], row_bytes = dim * sizeof(float);
    size_t most = ceil_div(BATCH_BYTES, row_bytes + sizeof(uint64_t));
    uint64_t *batch = NEW(uint64_t, most);
    float *values = must(malloc(most * row_bytes));
    gkv_status status = GKV_OK;
    for (uint64_t first = 0; status == GKV_OK && first < ids->len; first += most) {
        size_t count = min_u64(most, ids->len - first);
        gkv_op op = {kind, .key = rows->name, .array = array, .ids = batch, .id_count = count};
        status = disk_read(place_after(ids->data, first * sizeof *batch), batch,
                           count * sizeof *batch, err);
        if (status == GKV_OK)
            status = move_batch(kv, op, place_after(rows->data, first * row_bytes),
                                GKV_F32(values, count * dim), err);
        progress_add(bar, count * row_bytes);
    }
    free(batch);
    free(values);
    return status;
}
