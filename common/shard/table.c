/* Which rows a table has: their first values, their admission and their eviction. */
#include "shard/table.h"

#include "math/random.h"

#include <stdlib.h>

/* Under max_rows, how many ids that await admission are remembered for each row. */
#define CANDIDATES_PER_ROW 4

static uint32_t state_len(const key_spec *spec)
{
    return spec->rowwise ? 1 : (uint32_t)spec->dim;
}

/* The floats of a row that come before that state. */
static uint32_t width_before(const key_spec *spec, int state)
{
    unsigned earlier = optimizer_states(spec->optimizer, spec->hyper) & ((1U << state) - 1);
    return (uint32_t)spec->dim + (uint32_t)__builtin_popcount(earlier) * state_len(spec);
}

void table_init_rows(const key_spec *spec, rowmap *stored, rowmap *candidates)
{
    rowmap_init(stored, width_before(spec, OPTIMIZER_MAX_STATES), spec->max_rows > 0);
    rowmap_init(candidates, 1, spec->max_rows > 0);
}

table *table_new(part *p)
{
    table *t = calloc(1, sizeof *t);
    if (!t)
        return NULL;
    const key_spec *spec = &p->spec;
    t->part = p;
    t->dim = (size_t)spec->dim;
    unsigned states = optimizer_states(spec->optimizer, spec->hyper);
    for (int i = 0; i < OPTIMIZER_MAX_STATES; i++)
        t->state_at[i] = states >> i & 1 ? width_before(spec, i) : 0;
    table_init_rows(spec, &t->stored, &t->candidates);
    return t;
}

static void count_rows(table *t, uint64_t rows)
{
    job_stats *stats = &t->part->job->stats;
    stats->table_rows += rows - t->counted_rows;
    stats->value_bytes += (rows - t->counted_rows) * t->dim * sizeof(float);
    t->counted_rows = rows;
}

void table_free(table *t)
{
    if (!t)
        return;
    count_rows(t, 0);
    job_release(t->part->job, t->reserved_bytes);
    rowmap_fini(&t->stored);
    rowmap_fini(&t->candidates);
    t->part->table = NULL;
    free(t);
}

void table_initial_row(const table *t, uint64_t id, float *out)
{
    const key_spec *spec = &t->part->spec;
    if (spec->init == ROW_INIT_NORMAL)
        random_normal((uint64_t)spec->seed, id, (float)spec->scale, out, t->dim);
    else if (spec->init == ROW_INIT_UNIFORM)
        random_uniform((uint64_t)spec->seed, id, (float)spec->scale, out, t->dim);
    else
        memset(out, 0, t->dim * sizeof *out);
}

static void fill(float *out, size_t len, float value)
{
    for (size_t i = 0; i < len; i++)
        out[i] = value;
}

static float initial_state(const key_spec *spec, int state)
{
    return (float)optimizer_initial_state(spec->optimizer, spec->hyper, state);
}

static void read_state(const table *t, int state, uint32_t cell, float *out)
{
    const key_spec *spec = &t->part->spec;
    if (cell == NO_CELL) {
        fill(out, t->dim, initial_state(spec, state));
        return;
    }
    const float *values = row_values(row_at(&t->stored.rows, cell)) + t->state_at[state];
    if (spec->rowwise)
        fill(out, t->dim, *values);
    else
        memcpy(out, values, t->dim * sizeof *out);
}

void table_read(const table *t, gkv_array which, const uint64_t *ids, size_t count, float *out)
{
    for (size_t i = 0; i < count; i++, out += t->dim) {
        if (i % ROWMAP_PREFETCH_IDS == 0)
            rowmap_prefetch(&t->stored, ids + i, count - i, t->dim);
        uint32_t cell = rowmap_find(&t->stored, ids[i]);
        if (which != GKV_ARRAY_VALUE)
            read_state(t, (int)which - GKV_ARRAY_STATE_0, cell, out);
        else if (cell == NO_CELL)
            table_initial_row(t, ids[i], out);
        else
            memcpy(out, row_values(row_at(&t->stored.rows, cell)), t->dim * sizeof *out);
    }
}

/* ---- Room ---- */

static gkv_status out_of_memory(const table *t, fault *err)
{
    return fault_set(err, GKV_E_MEMORY, "a server ran out of memory for table '%s'", t->part->name);
}

gkv_status table_make_room(table *t, uint64_t rows, uint64_t candidates, fault *err)
{
    uint64_t bytes = rowmap_bytes(&t->stored, rows) + rowmap_bytes(&t->candidates, candidates);
    if (bytes > t->reserved_bytes) {
        if (job_reserve(t->part->job, bytes - t->reserved_bytes, err) != GKV_OK)
            return fault_prefix(err, "table '%s' cannot grow (max_rows would bound it)",
                                t->part->name);
        t->reserved_bytes = bytes;
    }
    bool ok = rowmap_make_room(&t->stored, rows) && rowmap_make_room(&t->candidates, candidates);
    return ok ? GKV_OK : out_of_memory(t, err);
}

gkv_status table_install(table *t, rowmap *stored, rowmap *candidates, fault *err)
{
    t->stored = *stored;
    t->candidates = *candidates;
    *stored = *candidates = (rowmap){0};
    count_rows(t, t->stored.rows.count);
    return table_make_room(t, 0, 0, err);
}

/* A float holds the count exactly, as admit_after is at most 2^24. */
static int64_t pushes_at(const table *t, uint32_t cell)
{
    return cell == NO_CELL ? 0 : (int64_t)*row_values(row_at(&t->candidates.rows, cell));
}

gkv_status table_make_room_for(table *t, const uint64_t *ids, size_t count, bool pushed, fault *err)
{
    int64_t admit_after = pushed ? t->part->spec.admit_after : 0;
    if (rowmap_room(&t->stored) >= count &&
        (admit_after <= 1 || rowmap_room(&t->candidates) >= count))
        return GKV_OK;
    uint64_t rows = 0, candidates = 0;
    for (size_t i = 0; i < count; i++) {
        if (i % ROWMAP_PREFETCH_IDS == 0) {
            rowmap_prefetch(&t->stored, ids + i, count - i, 0);
            rowmap_prefetch(&t->candidates, ids + i, count - i, 1);
        }
        if (rowmap_find(&t->stored, ids[i]) != NO_CELL)
            continue;
        int64_t pushes = pushes_at(t, rowmap_find(&t->candidates, ids[i]));
        rows += pushes + 1 >= admit_after;
        candidates += pushes == 0 && admit_after > 1;
    }
    return table_make_room(t, rows, candidates, err);
}

static uint64_t share_of(uint64_t total, uint32_t index, uint32_t count)
{
    return total / count + (index < total % count);
}

static bool trim(rowmap *m, uint64_t most, uint64_t *evicted)
{
    for (; m->rows.count > most; ++*evicted)
        if (!rowmap_remove(m, m->rows.oldest))
            return false;
    return true;
}

gkv_status table_settle(table *t, bool succeeded, fault *err)
{
    part *p = t->part;
    if (succeeded && p->spec.max_rows > 0) {
        const seat *at = &p->job->seat;
        uint64_t most = share_of((uint64_t)p->spec.max_rows, at->server, at->servers), unused = 0;
        most = max_u64(1, share_of(most, at->lane, at->lanes));
        succeeded = trim(&t->stored, most, &p->job->stats.evicted_rows) &&
                    trim(&t->candidates, most * CANDIDATES_PER_ROW, &unused);
    }
    count_rows(t, t->stored.rows.count);
    p->torn |= !succeeded;
    return succeeded ? GKV_OK : out_of_memory(t, err);
}

/* ---- Changes ---- */

static bool forget(rowmap *m, uint64_t id)
{
    uint32_t cell = rowmap_find(m, id);
    return cell == NO_CELL || rowmap_remove(m, cell);
}

bool table_remove(table *t, uint64_t id)
{
    return forget(&t->stored, id) && forget(&t->candidates, id);
}

bool table_admit(table *t, uint64_t id, bool *admitted)
{
    int64_t admit_after = t->part->spec.admit_after;
    *admitted = admit_after <= 1 || rowmap_find(&t->stored, id) != NO_CELL;
    if (*admitted)
        return true;
    uint32_t cell = rowmap_find(&t->candidates, id);
    int64_t pushes = pushes_at(t, cell) + 1;
    *admitted = pushes >= admit_after;
    if (*admitted)
        return true;
    row *r = cell == NO_CELL ? rowmap_add(&t->candidates, id) : rowmap_update(&t->candidates, cell);
    if (r)
        *row_values(r) = (float)pushes;
    return r != NULL;
}

float *table_write(table *t, uint64_t id, bool *is_new)
{
    uint32_t cell = rowmap_find(&t->stored, id);
    *is_new = cell == NO_CELL;
    if (*is_new && !forget(&t->candidates, id))
        return NULL;
    row *r = *is_new ? rowmap_add(&t->stored, id) : rowmap_update(&t->stored, cell);
    if (!r)
        return NULL;
    const key_spec *spec = &t->part->spec;
    for (int i = 0; *is_new && i < OPTIMIZER_MAX_STATES; i++)
        if (t->state_at[i])
            fill(row_values(r) + t->state_at[i], state_len(spec), initial_state(spec, i));
    return row_values(r);
}

bool table_set(table *t, gkv_array which, uint64_t id, const float *values)
{
    if (which != GKV_ARRAY_VALUE && rowmap_find(&t->stored, id) == NO_CELL)
        return true;
    bool is_new;
    float *target = table_write(t, id, &is_new);
    if (!target)
        return false;
    if (which == GKV_ARRAY_VALUE)
        memcpy(target, values, t->dim * sizeof *values);
    else
        memcpy(target + t->state_at[which - GKV_ARRAY_STATE_0], values,
               state_len(&t->part->spec) * sizeof *values);
    return true;
}

void table_visit(const table *t, uint64_t at, uint64_t len,
                 void (*visit)(void *arg, const void *values, size_t len), void *arg)
{
    const row_slabs *s = &t->stored.rows;
    uint64_t end = min_u64(ceil_div(at + len, t->dim), s->cells);
    for (uint64_t cell = ceil_div(at, t->dim); cell < end; cell++)
        if (!cell_is_free(s, (uint32_t)cell))
            visit(arg, row_values(row_at(s, (uint32_t)cell)), t->dim);
}
