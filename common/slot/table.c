/* Which rows a table has: their first values, their updates, their admission, eviction and expiry.
 */
#include "slot/table.h"

#include "math/random.h"
#include "math/states.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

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

table *table_new(const stored *p)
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
    bool expires = spec->expire_after > 0, ordered = expires || p->max_rows > 0;
    rowmap_init(&t->sets[ROWS_STORED], width_before(spec, OPTIMIZER_MAX_STATES) + expires, ordered);
    rowmap_init(&t->sets[ROWS_CANDIDATE], 1 + expires, ordered);
    return t;
}

/* A new max_rows evicts between two versions, so the present one may not be all that came before.
 */
void table_keep_journal(table *t, journal_memory *memory, uint64_t id)
{
    if (t->journal)
        return;
    t->journal = journal_new(memory, id, t->part->version, t->sets[ROWS_STORED].rows.cells);
    t->journal_floor = max_u64(t->part->version, t->last_removal);
}

void table_drop_journal(table *t)
{
    journal_free(t->journal);
    t->journal = NULL;
}

void table_free(table *t)
{
    if (!t)
        return;
    table_drop_journal(t);
    for (int i = 0; i < ROW_SET_COUNT; i++)
        rowmap_fini(&t->sets[i]);
    free(t);
}

bool table_lend(table *t, table *to)
{
    for (int i = 0; i < ROW_SET_COUNT; i++)
        if (!rowmap_lend(&t->sets[i], &to->sets[i].rows))
            return false;
    return true;
}

/* ---- Reading ---- */

static void initial_row(const table *t, uint64_t id, float *out)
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

void table_read_row(const table *t, gkv_array which, uint64_t id, const float *stored_row,
                    float *out)
{
    const key_spec *spec = &t->part->spec;
    int state = (int)which - GKV_ARRAY_STATE_0;
    if (which == GKV_ARRAY_VALUE && stored_row)
        memcpy(out, stored_row, t->dim * sizeof *out);
    else if (which == GKV_ARRAY_VALUE)
        initial_row(t, id, out);
    else if (which == GKV_ARRAY_LAST_PUSH)
        fill(out, t->dim, stored_row ? stored_row[t->sets[ROWS_STORED].rows.width - 1] : -1);
    else if (!stored_row)
        fill(out, t->dim, initial_state(spec, state));
    else if (spec->rowwise)
        fill(out, t->dim, stored_row[t->state_at[state]]);
    else
        memcpy(out, stored_row + t->state_at[state], t->dim * sizeof *out);
}

void table_read(const table *t, gkv_array which, const uint64_t *ids, size_t count, float *out)
{
    const rowmap *m = &t->sets[ROWS_STORED];
    uint32_t cells[ROWMAP_PREFETCH_IDS];
    for (size_t i = 0; i < count; i++, out += t->dim) {
        if (i % ROWMAP_PREFETCH_IDS == 0)
            rowmap_find_some(m, ids + i, count - i, t->dim, cells);
        uint32_t cell = cells[i % ROWMAP_PREFETCH_IDS];
        table_read_row(t, which, ids[i],
                       cell == NO_CELL ? NULL : row_values(row_at(&m->rows, cell)), out);
    }
}

static bool has_changed(const table *t, uint64_t id, uint32_t cell, uint64_t version)
{
    const journal *j = t->journal;
    if (!j || version < max_u64(t->journal_floor, j->forgotten) || version > t->part->version)
        return true;
    uint32_t stamp = cell == NO_CELL ? stamps_get(&j->removed, rowmap_find(&j->removed_ids, id))
                                     : stamps_get(&j->written, cell);
    return stamp > journal_stamp_of(j, version);
}

size_t table_pick_changed(const table *t, uint64_t version, const uint64_t *ids, size_t count,
                          uint32_t first, uint64_t *picked, uint32_t *positions)
{
    const rowmap *m = &t->sets[ROWS_STORED];
    uint32_t cells[ROWMAP_PREFETCH_IDS];
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        if (i % ROWMAP_PREFETCH_IDS == 0)
            rowmap_find_some(m, ids + i, count - i, 0, cells);
        picked[found] = ids[i];
        positions[found] = first + (uint32_t)i;
        found += has_changed(t, ids[i], cells[i % ROWMAP_PREFETCH_IDS], version);
    }
    return found;
}

void table_visit(const table *t, uint64_t at, uint64_t len, value_visitor visit, void *arg)
{
    const row_slabs *s = &t->sets[ROWS_STORED].rows;
    uint64_t end = min_u64(ceil_div(at + len, t->dim), s->cells);
    for (uint64_t cell = ceil_div(at, t->dim); cell < end; cell++)
        if (!cell_is_free(s, (uint32_t)cell))
            visit(arg, row_values(row_at(s, (uint32_t)cell)), t->dim);
}

/* ---- Room ---- */

uint64_t table_bytes(const table *t, row_counts more)
{
    uint64_t bytes = 0;
    for (int i = 0; i < ROW_SET_COUNT; i++)
        bytes += rowmap_bytes(&t->sets[i], more.of[i]);
    return bytes;
}

bool table_has_room(const table *t, uint64_t count, bool pushed)
{
    return rowmap_room(&t->sets[ROWS_STORED]) >= count &&
           (!pushed || t->part->spec.admit_after <= 1 ||
            rowmap_room(&t->sets[ROWS_CANDIDATE]) >= count);
}

/* A float holds the count exactly, as admit_after is at most 2^24. */
static int64_t pushes_at(const table *t, uint32_t cell)
{
    return cell == NO_CELL ? 0 : (int64_t)*row_values(row_at(&t->sets[ROWS_CANDIDATE].rows, cell));
}

void table_count_new(const table *t, const uint64_t *ids, size_t count, bool pushed,
                     row_counts *more)
{
    int64_t admit_after = pushed ? t->part->spec.admit_after : 0;
    uint32_t rows[ROWMAP_PREFETCH_IDS], candidates[ROWMAP_PREFETCH_IDS];
    for (size_t i = 0; i < count; i++) {
        if (i % ROWMAP_PREFETCH_IDS == 0) {
            rowmap_find_some(&t->sets[ROWS_STORED], ids + i, count - i, 0, rows);
            rowmap_find_some(&t->sets[ROWS_CANDIDATE], ids + i, count - i, 1, candidates);
        }
        if (rows[i % ROWMAP_PREFETCH_IDS] != NO_CELL)
            continue;
        int64_t pushes = pushes_at(t, candidates[i % ROWMAP_PREFETCH_IDS]);
        more->of[ROWS_STORED] += pushes + 1 >= admit_after;
        more->of[ROWS_CANDIDATE] += pushes == 0 && admit_after > 1;
    }
}

/* ---- Removing ---- */

static bool remove_row(table *t, row_set set, uint32_t cell)
{
    const row_slabs *s = &t->sets[set].rows;
    if (set == ROWS_STORED && t->journal &&
        !journal_remove(t->journal, row_at(s, cell)->id, t->part->version + 1, s->count))
        table_drop_journal(t);
    if (set == ROWS_STORED)
        t->last_removal = t->part->version + 1;
    aging_interrupt(&t->aging[set]);
    return rowmap_remove(&t->sets[set], cell);
}

static bool forget(table *t, row_set set, uint64_t id)
{
    uint32_t cell = rowmap_find(&t->sets[set], id);
    return cell == NO_CELL || remove_row(t, set, cell);
}

static uint64_t share_of(uint64_t total, uint32_t index, uint32_t count)
{
    return total / count + (index < total % count);
}

static bool expires(const table *t, uint64_t round)
{
    return round > 0 && t->part->spec.expire_after > 0;
}

static bool is_in_order(const table *t, row_set set, uint64_t round)
{
    return rowmap_is_in_order(&t->sets[set]) && (!expires(t, round) || t->aging[set].sorted);
}

static bool oldest_must_go(const table *t, const seat *at, row_set set, uint64_t round)
{
    const rowmap *m = &t->sets[set];
    uint64_t most = share_of((uint64_t)t->part->max_rows, at->server, at->servers);
    most = max_u64(1, share_of(most, at->lane, at->lanes));
    if (t->part->max_rows > 0 &&
        m->rows.count > most * (set == ROWS_CANDIDATE ? CANDIDATES_PER_ROW : 1))
        return true;
    return expires(t, round) && m->rows.count > 0 &&
           aging_age(m, m->rows.oldest, round) >= t->part->spec.expire_after;
}

bool table_overflows(const table *t, const seat *at, uint64_t round)
{
    for (row_set set = 0; set < ROW_SET_COUNT; set++)
        if (!is_in_order(t, set, round) || oldest_must_go(t, at, set, round))
            return true;
    return false;
}

void table_keep_order(table *t)
{
    for (row_set set = 0; t->part->max_rows > 0 && set < ROW_SET_COUNT; set++)
        rowmap_begin_order(&t->sets[set]);
}

bool table_evict(table *t, const seat *at, eviction step)
{
    uint32_t limit = (uint32_t)t->part->spec.expire_after;
    for (row_set set = 0; set < ROW_SET_COUNT; set++) {
        rowmap *m = &t->sets[set];
        if (!rowmap_order_some(m, step.most) ||
            (expires(t, step.round) &&
             !aging_sort_some(&t->aging[set], m, step.round, limit, step.most)))
            return false;
        for (uint64_t n = 0; n < step.most && is_in_order(t, set, step.round) &&
                             oldest_must_go(t, at, set, step.round);
             n++)
            if (!remove_row(t, set, m->rows.oldest))
                return false;
    }
    return true;
}

/* ---- Writing ---- */

/* The row in that cell, or with NO_CELL a new one. */
static row *write_row(table *t, row_set set, uint32_t cell, uint64_t id, uint64_t round)
{
    rowmap *m = &t->sets[set];
    row *r = cell == NO_CELL ? rowmap_add(m, id) : rowmap_update(m, cell);
    if (r && t->part->spec.expire_after > 0)
        aging_mark(m, r, round);
    aging_interrupt(&t->aging[set]);
    if (r && set == ROWS_STORED && t->journal &&
        !journal_write(t->journal, cell == NO_CELL ? rowmap_find(m, id) : cell,
                       t->part->version + 1))
        table_drop_journal(t);
    return r;
}

/* Counts a push of the id, and says whether it may have a row. */
static bool admit(table *t, uint64_t id, uint64_t round, bool *admitted)
{
    int64_t admit_after = t->part->spec.admit_after;
    *admitted = admit_after <= 1 || rowmap_find(&t->sets[ROWS_STORED], id) != NO_CELL;
    if (*admitted)
        return true;
    uint32_t cell = rowmap_find(&t->sets[ROWS_CANDIDATE], id);
    int64_t pushes = pushes_at(t, cell) + 1;
    *admitted = pushes >= admit_after;
    if (*admitted)
        return true;
    row *r = write_row(t, ROWS_CANDIDATE, cell, id, round);
    if (r)
        *row_values(r) = (float)pushes;
    return r != NULL;
}

/* A new row has its initial optimizer state, and weights that are unset. */
static float *row_to_write(table *t, uint64_t id, uint64_t round, bool *is_new)
{
    uint32_t cell = rowmap_find(&t->sets[ROWS_STORED], id);
    *is_new = cell == NO_CELL;
    if (*is_new && !forget(t, ROWS_CANDIDATE, id))
        return NULL;
    row *r = write_row(t, ROWS_STORED, cell, id, round);
    if (!r)
        return NULL;
    const key_spec *spec = &t->part->spec;
    for (int i = 0; *is_new && i < OPTIMIZER_MAX_STATES; i++)
        if (t->state_at[i])
            fill(row_values(r) + t->state_at[i], state_len(spec), initial_state(spec, i));
    return row_values(r);
}

bool table_set(table *t, const row_batch *b)
{
    bool weights = b->which == GKV_ARRAY_VALUE, is_new;
    size_t at = 0, len = t->dim;
    if (b->which == GKV_ARRAY_LAST_PUSH) {
        at = t->sets[ROWS_STORED].rows.width - 1;
        len = 1;
        t->aging[ROWS_STORED] = (aging){0};
    } else if (!weights) {
        at = t->state_at[b->which - GKV_ARRAY_STATE_0];
        len = state_len(&t->part->spec);
    }

    for (size_t i = 0; i < b->count; i++) {
        if (i % ROWMAP_PREFETCH_IDS == 0)
            rowmap_prefetch(&t->sets[ROWS_STORED], b->ids + i, b->count - i, t->dim);
        if (!weights && rowmap_find(&t->sets[ROWS_STORED], b->ids[i]) == NO_CELL)
            continue;
        float *target = row_to_write(t, b->ids[i], t->part->steps, &is_new);
        if (!target)
            return false;
        memcpy(target + at, b->values + i * t->dim, len * sizeof *target);
    }
    return true;
}

bool table_delete(table *t, const row_batch *b)
{

    for (size_t i = 0; i < b->count; i++) {
        if (i % ROWMAP_PREFETCH_IDS == 0)
            rowmap_prefetch(&t->sets[ROWS_STORED], b->ids + i, b->count - i, 0);
        if (!forget(t, ROWS_STORED, b->ids[i]) || !forget(t, ROWS_CANDIDATE, b->ids[i]))
            return false;
    }
    return true;
}

/* ---- Updating ---- */

/* Of what the optimizer descends along. The order of the additions is the same on every CPU. */
static float mean_square(const optimizer_step *step)
{
    enum { LANES = 8 };
    const float *gradient = step->gradient, *weights = step->weights;
    float sign = step->hyper[HYPER_MAXIMIZE] != 0 ? -1 : 1;
    float decay = (float)step->hyper[HYPER_WEIGHT_DECAY], sums[LANES] = {0}, total = 0;
    size_t at = 0;
    for (; at + LANES <= step->len; at += LANES) {
        for (int i = 0; i < LANES; i++) {
            float g = sign * gradient[at + i] + decay * weights[at + i];
            sums[i] += g * g;
        }
    }
    for (; at < step->len; at++) {
        float g = sign * gradient[at] + decay * weights[at];
        total += g * g;
    }
    for (int i = 0; i < LANES; i++)
        total += sums[i];
    return total / (float)step->len;
}

/* With one sum for the whole row, Adagrad is SGD at a rate of the row's own. */
static bool apply_rowwise(const kernels *k, optimizer_step step)
{
    const double *h = step.hyper;
    float *state = step.states[ADAGRAD_SUM], sum = *state + mean_square(&step);
    if (!isfinite(sum))
        return false;
    *state = sum;
    double lr = h[HYPER_LR] / (1 + (double)(step.step - 1) * h[HYPER_LR_DECAY]);
    const double hyper[HYPER_COUNT] = {
        [HYPER_LR] = fmin(lr / (sqrt((double)sum) + h[HYPER_EPS]), FLT_MAX),
        [HYPER_WEIGHT_DECAY] = h[HYPER_WEIGHT_DECAY],
        [HYPER_MAXIMIZE] = h[HYPER_MAXIMIZE],
    };
    step.id = OPTIMIZER_SGD;
    step.hyper = hyper;
    return optimizer_apply(k, &step);
}

static bool update_row(table *t, const kernels *k, uint64_t id, optimizer_step *step,
                       bool *overflowed)
{
    float *values = row_to_write(t, id, table_round(t, step->step), &step->new_states);
    if (!values)
        return false;
    if (step->id == OPTIMIZER_NONE) {
        memcpy(values, step->gradient, t->dim * sizeof *values);
        return true;
    }
    if (step->new_states)
        initial_row(t, id, values);
    step->weights = values;
    for (int i = 0; i < OPTIMIZER_MAX_STATES; i++)
        step->states[i] = values + t->state_at[i];
    *overflowed |= !(t->part->spec.rowwise ? apply_rowwise(k, *step) : optimizer_apply(k, step));
    return true;
}

bool table_update(table *t, const kernels *k, row_batch *b)
{
    optimizer_step step = {t->part->spec.optimizer, t->part->hyper,   b->step,
                           .dtype = GKV_DTYPE_F32,  .limit = FLT_MAX, .len = t->dim};

    for (size_t i = 0; i < b->count; i++) {
        if (i % ROWMAP_PREFETCH_IDS == 0)
            rowmap_prefetch(&t->sets[ROWS_STORED], b->ids + i, b->count - i,
                            t->sets[ROWS_STORED].rows.width);
        bool admitted;
        step.gradient = b->gradients[i];
        if (!admit(t, b->ids[i], table_round(t, b->step), &admitted) ||
            (admitted && !update_row(t, k, b->ids[i], &step, &b->overflowed)))
            return false;
    }
    return true;
}
