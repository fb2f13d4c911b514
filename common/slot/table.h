/* A table's rows on one lane. Its part has no elements, and gives it what every key has. */
#pragma once

#include "math/kernels.h"
#include "slot/aging.h"
#include "slot/journal.h"
#include "slot/rowmap.h"
#include "slot/stored.h"

typedef struct table {
    const stored *part;
    size_t dim;
    uint32_t state_at[OPTIMIZER_MAX_STATES]; /* within a row, after its weights; 0 if unused */
    rowmap sets[ROW_SET_COUNT];
    aging aging[ROW_SET_COUNT];
    journal *journal;       /* may be NULL */
    uint64_t journal_floor; /* it has seen all that came after this version */
    uint64_t last_removal;  /* the version that this is part of */
    uint64_t reserved_bytes;
} table;

table *table_new(const stored *p); /* NULL when out of memory */
void table_free(table *t);         /* accepts NULL */

void table_keep_journal(table *t, journal_memory *memory, uint64_t id);
void table_drop_journal(table *t);

/* Makes an empty table refer to the rows, without their index. False when out of memory. */
bool table_lend(table *t, table *to);

static inline uint64_t table_rows(const table *t)
{
    return t->sets[ROWS_STORED].rows.count;
}

/* The round that an update counts as. Under async a later step may have overtaken it. */
static inline uint64_t table_round(const table *t, uint64_t step)
{
    return max_u64(step, t->part->steps);
}

/* The memory of its rows, with room for `more`. */
uint64_t table_bytes(const table *t, row_counts more);

/* Whether so many ids can be written, whichever they are, in the memory that it has. */
bool table_has_room(const table *t, uint64_t count, bool pushed);

/* Adds what writing these ids would. An id that is there twice counts twice. */
void table_count_new(const table *t, const uint64_t *ids, size_t count, bool pushed,
                     row_counts *more);

/* One step of getting rid of rows. */
typedef struct eviction {
    uint64_t most;
    uint64_t round; /* that is ending, which lets rows expire; or 0 */
} eviction;

/* Whether it has rows beyond the seat's share of max_rows, expired, or not yet in order. */
bool table_overflows(const table *t, const seat *at, uint64_t round);

/* Copies those of the ids whose rows may differ from what they were at that version, with their
 * positions counted from `first`. Returns how many. */
size_t table_pick_changed(const table *t, uint64_t version, const uint64_t *ids, size_t count,
                          uint32_t first, uint64_t *picked, uint32_t *positions);

/* One array of a row, from all that is `stored` of it or with NULL as it would begin. A rowwise
 * state is repeated. */
void table_read_row(const table *t, gkv_array which, uint64_t id, const float *stored_row,
                    float *out);
void table_read(const table *t, gkv_array which, const uint64_t *ids, size_t count, float *out);
void table_visit(const table *t, uint64_t at, uint64_t len, value_visitor visit, void *arg);

/* Some rows of one write. */
typedef struct row_batch {
    const uint64_t *ids;
    size_t count;

    gkv_array which; /* of a set. A state is set only in a row that is stored. */
    const float *values;

    const float *const *gradients; /* of an update: each id's, reduced */
    uint64_t step;
    bool overflowed; /* its outcome */
} row_batch;

/* For slot_apply(). Each returns false when out of memory. */
bool table_update(table *t, const kernels *k, row_batch *b);
bool table_set(table *t, const row_batch *b);
bool table_delete(table *t, const row_batch *b);
void table_keep_order(table *t);
bool table_evict(table *t, const seat *at, eviction step);
