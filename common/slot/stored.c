#include "slot/stored.h"

#include "base/map.h"
#include "slot/table.h"
#include "wire/generation.h"

#include <string.h>

static stored *allocate(pool *from, const char *name)
{
    size_t name_bytes = strlen(name) + 1;
    stored *p = pool_alloc(from, sizeof *p + name_bytes);
    if (p)
        memcpy(p->name, name, name_bytes);
    return p;
}

stored *stored_new(pool *from, const definition *d)
{
    const part_info *info = &d->info;
    stored *p = allocate(from, info->name);
    if (!p)
        return NULL;
    list_init(&p->link);
    p->id = d->id;
    p->birth = info->birth;
    p->home = d->home;
    p->collective = d->collective;
    p->collective.name = p->name;
    p->first = p->collective.first = info->first;
    p->len = p->collective.len = info->len;
    p->spec = info->spec;
    hyper_change_write(&info->declared, p->spec.hyper, &p->spec.max_rows);
    p->max_rows = info->spec.max_rows;
    memcpy(p->hyper, info->spec.hyper, sizeof p->hyper);
    p->version = info->version;
    p->steps = info->steps;
    p->batch = info->batch;
    p->torn = info->torn;
    p->loose = info->loose;
    p->adopted = info->adopted;
    p->exact = info->exact;
    for (int i = 0; i < ARRAY_COUNT; i++)
        p->arrays[i] = (array){.len = p->len, .dtype = array_dtype(i, p->spec.dtype)};
    if (!p->spec.dim || (p->table = table_new(p)))
        return p;
    stored_free(p);
    return NULL;
}

void stored_describe(const stored *p, part_info *out)
{
    *out = (part_info){p->name, p->first, p->len, p->version, p->birth, p->torn, p->spec};
    memcpy(out->spec.hyper, p->hyper, sizeof p->hyper);
    out->spec.max_rows = p->max_rows;
    out->declared.bounds = p->max_rows != p->spec.max_rows;
    out->declared.max_rows = p->spec.max_rows;
    memcpy(out->declared.values, p->spec.hyper, sizeof p->hyper);
    for (int i = 0; i < HYPER_FIRST_FIXED; i++)
        out->declared.mask |= (uint32_t)(p->hyper[i] != p->spec.hyper[i]) << i;
    for (int i = 0; i < ARRAY_COUNT; i++)
        out->arrays |= (uint8_t)((p->arrays[i].pages != NULL) << i);
    out->arrays |= p->filed.arrays;
    out->steps = p->steps;
    out->loose = p->loose;
    out->adopted = p->adopted;
    out->exact = p->exact;
    out->batch = p->batch;
}

stored *stored_share(pool *from, const stored *original)
{
    definition d = {original->id, original->home, .collective = original->collective};
    stored_describe(original, &d.info);
    stored *p = stored_new(from, &d);
    bool ok = p && (!p->table || table_lend(original->table, p->table));
    for (int i = 0; ok && i < ARRAY_COUNT; i++)
        ok = array_share(&p->arrays[i], from, &original->arrays[i]);
    if (!ok)
        stored_free(p);
    return ok ? p : NULL;
}

void stored_free(stored *p)
{
    if (!p)
        return;
    for (int i = 0; i < ARRAY_COUNT; i++)
        array_clear(&p->arrays[i]);
    table_free(p->table);
    list_remove(&p->link);
    pool_release(p);
}

void stored_move(stored *p, pool *to)
{
    pool_adopt_object(to, p);
    for (int i = 0; i < ARRAY_COUNT; i++)
        array_move(&p->arrays[i], to);
}

gkv_dtype stored_accumulator(const stored *p)
{
    collective_kind kind = p->collective.kind;
    return kind == COLLECTIVE_BROADCAST || kind == COLLECTIVE_GATHER || kind == COLLECTIVE_TRANSFER
               ? p->spec.dtype
               : dtypes[p->spec.dtype].accumulator;
}

bool stored_has_master(const stored *p)
{
    bool coarse = p->spec.pull_codec != CODEC_NONE && p->spec.consistency == CONSISTENCY_SYNC;
    return p->spec.optimizer != OPTIMIZER_NONE &&
           (coarse || stored_accumulator(p) != p->spec.dtype);
}

/* Of the accumulator's width, with one round's sums. */
static uint64_t count_wide_arrays(const stored *p)
{
    return 1 + (stored_has_master(p) || codec_feeds_back(p->spec.pull_codec)) +
           (uint64_t)__builtin_popcount(optimizer_states(p->spec.optimizer, p->hyper));
}

/* Of the last round's result, as it was encoded. */
static uint64_t packet_bytes(const stored *p)
{
    return stored_is_key(p) && p->spec.pull_codec != CODEC_NONE ? 2 * p->len : 0;
}

uint64_t stored_bytes(const stored *p)
{
    uint64_t bytes = pool_cost(sizeof *p + strlen(p->name) + 1) + MAP_ENTRY_BYTES +
                     (p->table ? pool_cost(sizeof *p->table) : 0);
    if (p->filed.arrays)
        return bytes;
    bytes += stored_is_key(p) ? array_cost(p->len, p->spec.dtype) : 0;
    return bytes + count_wide_arrays(p) * array_cost(p->len, stored_accumulator(p)) +
           packet_bytes(p);
}

uint64_t stored_bytes_to_load(const stored *p)
{
    enum { LEAST_BYTES = 512 };
    if (stored_use(p) == MEMORY_WORKING)
        return 0;
    uint64_t bytes_per_elem =
        dtype_size(p->spec.dtype) + count_wide_arrays(p) * dtype_size(stored_accumulator(p));
    return LEAST_BYTES + p->len * bytes_per_elem + packet_bytes(p) +
           (p->table ? table_bytes(p->table, p->filed.rows) : 0);
}

memory_use stored_use(const stored *p)
{
    return stored_is_key(p) && !is_state_key(p->name) ? MEMORY_STORED : MEMORY_WORKING;
}

uint64_t stored_rows(const stored *p)
{
    return p->table ? table_rows(p->table) + p->filed.rows.of[ROWS_STORED] : 0;
}

uint64_t stored_shared_bytes(const stored *p)
{
    uint64_t bytes = pool_cost(sizeof *p) + (p->table ? table_bytes(p->table, (row_counts){0}) : 0);
    for (const array *a = p->arrays; a < p->arrays + ARRAY_COUNT; a++)
        bytes += a->pages ? array_cost(a->len, a->dtype) : 0;
    return bytes;
}

void stored_visit(const stored *p, uint64_t at, uint64_t len, value_visitor visit, void *arg)
{
    if (p->table) {
        table_visit(p->table, at, len, visit, arg);
        return;
    }
    for (uint64_t end = at + len; at < end; at = page_end(at, end))
        visit(arg, array_at(&p->arrays[GKV_ARRAY_VALUE], at), page_end(at, end) - at);
}
