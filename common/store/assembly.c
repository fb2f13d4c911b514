#include "store/assembly.h"

#include <stdlib.h>
#include <string.h>

gkv_status assembly_init(assembly *a, assembly_mode mode, const seat *at, pool *from, fault *err)
{
    *a = (assembly){mode, .result = snapshot_new()};
    list_init(&a->drafts);
    if (!a->result) {
        pool_free(from);
        return fault_no_memory(err);
    }
    a->result->seat = *at;
    a->result->pool = from ? from : pool_new();
    return a->result->pool ? GKV_OK : fault_no_memory(err);
}

void assembly_fini(assembly *a)
{
    LIST_EACH (draft, d, &a->drafts, link) {
        stored_free(d->part);
        for (int i = 0; i < ARRAY_COUNT; i++)
            writer_fini(&d->extents[i]);
        free(d);
    }
    for (size_t i = 0; i < COUNT_OF(a->streams); i++)
        if (a->streams[i])
            fclose(a->streams[i]);
    map_fini(&a->by_id);
    snapshot_free(a->result);
}

/* Each lane evicted by an order of its own, so rows of several lanes are taken to be as old as
 * their places in those orders. */
static void finish_file(draft *d)
{
    for (int i = 0; d->part->table && i < ROW_SET_COUNT; i++) {
        rowmap *m = &d->part->table->sets[i];
        rowmap_interleave(m, d->earlier_rows[i]);
        d->earlier_rows[i] = m->rows.count;
    }
}

static bool is_same_key(const stored *p, const part_info *info)
{
    return p->birth == info->birth && p->spec.len == info->spec.len &&
           p->spec.dtype == info->spec.dtype && p->spec.dim == info->spec.dim;
}

static void merge(draft *d, const part_info *info)
{
    stored *p = d->part;
    p->torn = (tear)max_u64(max_u64(p->torn, info->torn),
                            info->version != p->version ? TORN_BY_RUN : TORN_NOT);
    p->version = max_u64(p->version, info->version);
    p->steps = max_u64(p->steps, info->steps);
    finish_file(d);
}

static gkv_status add_draft(assembly *a, definition *def, draft *namesake, draft **out, fault *err)
{
    span here = {0};
    bool placed = place_at(&a->result->seat, def->id, def->info.spec.len, &here);
    if (!placed && !def->info.spec.dim)
        return GKV_OK;
    def->home = placed && here.first == 0;
    def->info.first = here.first;
    def->info.len = here.len;
    draft *d = calloc(1, sizeof *d);
    if (!d)
        return fault_no_memory(err);
    list_append(&a->drafts, &d->link);
    d->part = stored_new(a->result->pool, def);
    if (!d->part || (!namesake && !map_put(&a->by_id, def->id, d)))
        return fault_no_memory(err);
    if (namesake)
        namesake->namesake = d;
    *out = d;
    return GKV_OK;
}

gkv_status assembly_describe(assembly *a, definition *d, draft **out, fault *err)
{
    uint64_t described = d->info.spec.dim ? 1 : d->info.len;
    draft *last = NULL;
    for (*out = map_get(&a->by_id, d->id); *out && !is_same_key((*out)->part, &d->info);
         *out = last->namesake)
        last = *out;
    if (*out)
        merge(*out, &d->info);
    else
        TRY(add_draft(a, d, last, out, err));
    if (*out)
        (*out)->described += described;
    return GKV_OK;
}

bool draft_overlaps(const draft *d, uint64_t first, uint64_t len)
{
    return first < d->part->first + d->part->len && d->part->first < first + len;
}

bool draft_fill(assembly *a, draft *d, gkv_array which, uint64_t first, size_t len,
                const uint8_t *values)
{
    array *target = &d->part->arrays[which];
    size_t size = dtype_size(target->dtype);
    uint64_t start = d->part->first, end = min_u64(first + len - start, target->len);
    for (uint64_t at = max_u64(first, start) - start; at < end; at = page_end(at, end)) {
        d->filled[which] += page_end(at, end) - at;
        if (a->mode != ASSEMBLE_CONTENTS)
            continue;
        if (!array_provide(target, a->result->pool, at))
            return false;
        memcpy(array_at(target, at), values + (start + at - first) * size,
               (page_end(at, end) - at) * size);
    }
    return true;
}

bool draft_note(assembly *a, draft *d, gkv_array which, uint64_t first, size_t len,
                block_place place)
{
    if (a->mode != ASSEMBLE_INDEX || len == 0)
        return true;
    a->refers = true;
    put_bytes(&d->extents[which], &(extent){first, (uint32_t)len, a->file, place}, sizeof(extent));
    return !d->extents[which].failed;
}

gkv_status draft_add_row(const assembly *a, draft *d, row_set set, uint64_t id, const void *values,
                         fault *err)
{
    if (a->mode != ASSEMBLE_CONTENTS) {
        d->part->filed.rows.of[set]++;
        return GKV_OK;
    }
    rowmap *m = &d->part->table->sets[set];
    if (rowmap_find(m, id) != NO_CELL)
        return fault_set(err, GKV_E_DATA, "a row of '%s' is there twice", d->part->name);
    row *added = rowmap_add(m, id);
    if (!added)
        return fault_no_memory(err);
    memcpy(row_values(added), values, m->rows.width * sizeof(float));
    return GKV_OK;
}

/* A key is committed after all its parts are made, and deleted at its home first. So if some lanes
 * had no part, it did not exist. */
static bool is_remnant(const draft *d, const seat *writers)
{
    const stored *p = d->part;
    span whole = {.len = writers->lanes};
    if (!p->table)
        place_at(&(seat){writers->server, writers->servers, 0, 1}, p->id, p->spec.len, &whole);
    return stored_is_key(p) && d->described < whole.len;
}

/* A first round that was cut short leaves state for some pages only. It starts again. */
static gkv_status finish_arrays(const assembly *a, draft *d, fault *err)
{
    stored *p = d->part;
    bool loads = a->mode == ASSEMBLE_CONTENTS;
    if (loads && p->len == 0 && !array_provide(&p->arrays[GKV_ARRAY_VALUE], a->result->pool, 0))
        return fault_no_memory(err);
    for (int i = 0; i < ARRAY_COUNT; i++) {
        bool whole = d->filled[i] == p->len &&
                     (loads ? array_is_whole(&p->arrays[i]) : p->len > 0 || i == GKV_ARRAY_VALUE);
        if (!whole && i == GKV_ARRAY_VALUE && stored_is_key(p))
            return fault_set(err, GKV_E_DATA, "some of '%s' is missing", p->name);
        if (!whole)
            array_clear(&p->arrays[i]);
        p->filed.arrays |= (uint8_t)((!loads && (whole || i == GKV_ARRAY_VALUE)) << i);
    }
    return GKV_OK;
}

static gkv_status finish_draft(assembly *a, draft *d, fault *err)
{
    snapshot *c = a->result;
    stored *p = d->part;
    if (map_get(&c->by_id, p->id))
        return fault_set(err, GKV_E_DATA, "its files disagree about '%s'", p->name);
    finish_file(d);
    TRY(finish_arrays(a, d, err));
    if (!map_put(&c->by_id, p->id, p) || !map_put(&a->by_id, p->id, d))
        return fault_no_memory(err);
    list_append(&c->parts, &p->link);
    d->dtype = p->spec.dtype;
    d->row_width = p->table ? p->table->sets[ROWS_STORED].rows.width : 0;
    d->part = NULL;
    return GKV_OK;
}

gkv_status assembly_finish(assembly *a, const seat *writers, fault *err)
{
    map_fini(&a->by_id);
    LIST_EACH (draft, d, &a->drafts, link) {
        if (!is_remnant(d, writers))
            TRY(finish_draft(a, d, err));
        stored_free(d->part);
        d->part = NULL;
    }
    return GKV_OK;
}
