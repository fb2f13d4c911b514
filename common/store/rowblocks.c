#include "store/rowblocks.h"

#include "wire/rows.h"

#include <stdlib.h>

#define USUAL_BLOCK_BYTES (256 * KIB)

_Static_assert(sizeof(float) * GKV_MAX_TABLE_DIM * (1 + OPTIMIZER_MAX_STATES) <= BLOCK_MAX_BYTES,
               "a row fits a block");

static gkv_status write_set(block_file *f, uint32_t type, const seat *at, row_set set,
                            const row_slabs *s, uint8_t *room, fault *err)
{
    size_t row_bytes = s->width * sizeof(float);
    size_t most = ceil_div(USUAL_BLOCK_BYTES, sizeof(uint64_t) + row_bytes);
    for (uint32_t cell = cell_first(s); cell != NO_CELL;) {
        writer w = {0};
        put_u8(&w, (uint8_t)set);
        put_u32(&w, s->width);
        put_u32(&w, at->lane);
        put_u32(&w, at->lanes);
        size_t count = 0;
        for (; cell != NO_CELL && count < most; cell = cell_after(s, cell)) {
            const row *r = row_at(s, cell);
            put_u64(&w, r->id);
            memcpy(room + count++ * row_bytes, row_values(r), row_bytes);
        }
        TRY(block_write(f, type, &w, room, count * row_bytes, err));
    }
    return GKV_OK;
}

gkv_status row_blocks_write(block_file *f, uint32_t type, const seat *at, const table *t,
                            fault *err)
{
    uint8_t *room = malloc(BLOCK_MAX_BYTES);
    gkv_status status = room ? GKV_OK : fault_no_memory(err);
    for (row_set set = 0; status == GKV_OK && set < ROW_SET_COUNT; set++)
        status = write_set(f, type, at, set, &t->sets[set].rows, room, err);
    free(room);
    return status;
}

/* Lanes divide the range of one hash evenly, so two can share rows only if their shares overlap. */
static bool lanes_overlap(const seat *at, uint64_t lane, uint64_t lanes)
{
    return lane * at->lanes < (at->lane + 1) * lanes && at->lane * lanes < (lane + 1) * at->lanes;
}

gkv_status row_block_describe(block_file *f, row_block *out, fault *err)
{
    reader *r = &f->description;
    out->set = get_u8(r);
    out->row_bytes = get_u32(r) * sizeof(float);
    out->lane = get_u32(r);
    out->lanes = get_u32(r);
    out->count = r->len / sizeof(uint64_t);
    out->ids = *r;
    if (r->failed || out->set >= ROW_SET_COUNT || out->lane >= out->lanes ||
        out->count * out->row_bytes != f->data_bytes)
        return block_damaged(f, "rows are described wrongly", err);
    return GKV_OK;
}

gkv_status row_block_read(block_file *f, assembly *a, draft *d, fault *err)
{
    row_block b;
    const uint8_t *data;
    TRY(row_block_describe(f, &b, err));
    if (!a)
        return block_data(f, &data, err);
    const seat *at = &a->result->seat;
    const table *t = d ? d->part->table : NULL;
    if (!t || b.row_bytes != t->sets[b.set].rows.width * sizeof(float))
        return block_damaged(f, "rows do not fit their table", err);
    if (!lanes_overlap(at, b.lane, b.lanes))
        return GKV_OK;
    TRY(block_data(f, &data, err));
    uint64_t before = stored_rows(d->part);
    for (size_t i = 0; i < b.count; i++) {
        uint64_t id = get_u64(&b.ids);
        if (row_server(id, at->servers) != at->server || row_lane(id, b.lanes) != b.lane)
            return block_damaged(f, "a row belongs elsewhere", err);
        if (row_lane(id, at->lanes) == at->lane &&
            draft_add_row(a, d, b.set, id, data + i * b.row_bytes, err) != GKV_OK)
            return fault_prefix(err, "%s", f->path);
    }
    return draft_note(a, d, GKV_ARRAY_VALUE, before, stored_rows(d->part) - before, f->place)
               ? GKV_OK
               : fault_no_memory(err);
}
