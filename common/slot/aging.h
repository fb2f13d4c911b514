/* The ages of rows, under expire_after.
 *
 * A row's last value is then the round that last wrote it, modulo 2^24 so that a float holds it.
 * The order of writing is that of age, and what expires is at its old end. Only rows that come from
 * files or from a tool may be out of that order, and are sorted before any of them expires. */
#pragma once

#include "slot/rowmap.h"

/* How far the sorting has got. Zeroed, it has yet to begin. */
typedef struct aging {
    bool sorted;
    uint32_t pass; /* the first only looks, and each further one goes by a bit of the age */
    uint32_t cell, left;
    bool disordered;
} aging;

void aging_mark(const rowmap *m, row *r, uint64_t round);

/* In rounds, as of the end of this one. */
uint32_t aging_age(const rowmap *m, uint32_t cell, uint64_t round);

/* Goes on with the sorting, for about so many rows. Ages from `limit` up count as one. False when
 * out of memory. */
bool aging_sort_some(aging *a, rowmap *m, uint64_t round, uint32_t limit, uint64_t most);

/* Call this if rows are written while it is not sorted. */
static inline void aging_interrupt(aging *a)
{
    *a = (aging){.sorted = a->sorted};
}
