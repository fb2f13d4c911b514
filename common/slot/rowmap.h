/* Rows of one width, found by id, and optionally kept in the order in which they were written.
 *
 * Rows lie in small slabs and never change their cell. The index is a linear hash table: it splits
 * one bucket for each row that is added, so that growing never takes long. Its chains and hashes
 * lie apart from the rows, so a split, or the search for an id that is not there, touches no row.
 * Over its values a row costs 16 bytes of header, 12 of the index and under 3 of its slab.
 *
 * Like an array's pages, slabs are counted, and one that a checkpoint refers to is copied before it
 * is written. */
#pragma once

#include "base/buffer.h"
#include "base/util.h"

#define NO_CELL UINT32_MAX
#define ROWMAP_MAX_CELLS (UINT32_MAX - 1)

typedef struct __attribute__((packed, aligned(4))) row {
    uint64_t id;
    uint32_t older, newer; /* `older` is its own cell while that is free */
} row;

static inline float *row_values(const row *r)
{
    return (float *)((const char *)r + sizeof *r);
}

/* The rows themselves, which is all that a checkpoint needs. */
typedef struct row_slabs {
    buffer **slabs;
    size_t slab_count;
    uint32_t slab_shift; /* a slab has 2^slab_shift cells */
    uint32_t width;      /* floats in a row */
    uint32_t cells;      /* that have ever been used */
    uint32_t count;
    bool ordered;
    uint32_t oldest, newest;
} row_slabs;

typedef struct rowmap {
    row_slabs rows;
    size_t slab_capacity;
    uint32_t first_free;
    uint32_t unordered; /* the last so many cells have yet to be put in order */
    bool lent;          /* some slabs may be shared */

    struct segment **segments; /* of the index */
    size_t segment_count, segment_capacity;
    uint64_t buckets, mask; /* the mask covers the next power of two */
} rowmap;

void rowmap_init(rowmap *m, uint32_t width, bool ordered);
void rowmap_fini(rowmap *m);

static inline size_t row_stride(const row_slabs *s)
{
    return sizeof(row) + s->width * sizeof(float);
}

/* A slab's bytes follow its header, which this spares a reader from loading. */
static inline row *row_at(const row_slabs *s, uint32_t cell)
{
    char *slab = (char *)(s->slabs[cell >> s->slab_shift] + 1);
    return (row *)(slab + (cell & ((1U << s->slab_shift) - 1)) * row_stride(s));
}

static inline bool cell_is_free(const row_slabs *s, uint32_t cell)
{
    return row_at(s, cell)->older == cell;
}

/* Go through the cells that are in use, the oldest first if there is an order, to NO_CELL. */
uint32_t cell_first(const row_slabs *s);
uint32_t cell_after(const row_slabs *s, uint32_t cell);

/* The memory that it has, or would have with room for `more` rows. */
uint64_t rowmap_bytes(const rowmap *m, uint64_t more);

/* How many rows can be added without more room. */
uint64_t rowmap_room(const rowmap *m);

/* Those that return a bool or a pointer fail only for want of memory. */

uint32_t rowmap_find(const rowmap *m, uint64_t id); /* NO_CELL if it is not there */

/* Brings the headers and first `width` values of the first so many ids' rows into the cache,
 * waiting for all at once. The second also finds them. */
#define ROWMAP_PREFETCH_IDS 32
void rowmap_prefetch(const rowmap *m, const uint64_t *ids, size_t count, size_t width);
void rowmap_find_some(const rowmap *m, const uint64_t *ids, size_t count, size_t width,
                      uint32_t cells[ROWMAP_PREFETCH_IDS]);

/* Each gives a row to write, and makes it the newest. An added one holds anything. */
row *rowmap_add(rowmap *m, uint64_t id);
row *rowmap_update(rowmap *m, uint32_t cell);

bool rowmap_remove(rowmap *m, uint32_t cell);

/* Gives a map that has kept no order that of its cells, some at a time. Nothing else may write to
 * it until it is in order. */
void rowmap_begin_order(rowmap *m);
bool rowmap_order_some(rowmap *m, uint64_t most);

static inline bool rowmap_is_in_order(const rowmap *m)
{
    return m->unordered == 0;
}

/* For a map that has only been added to: spreads the rows from cell `first` on evenly among those
 * before them in the order of writing, and keeps the order within each lot. */
void rowmap_interleave(rowmap *m, uint32_t first);

/* Takes references to the rows as they are now. Another thread may read them. */
bool rowmap_lend(rowmap *m, row_slabs *out);
void row_slabs_fini(row_slabs *s); /* on the map's thread */

struct carrier;

/* The receiver's is as rowmap_init() left it. */
void rowmap_carry(struct carrier *c, rowmap *m);
