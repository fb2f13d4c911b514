#include "slot/aging.h"

#define ROUNDS (1U << 24)

void aging_mark(const rowmap *m, row *r, uint64_t round)
{
    row_values(r)[m->rows.width - 1] = (float)(round % ROUNDS);
}

uint32_t aging_age(const rowmap *m, uint32_t cell, uint64_t round)
{
    float mark = row_values(row_at(&m->rows, cell))[m->rows.width - 1];
    uint32_t written = mark >= 0 && mark < ROUNDS ? (uint32_t)mark : 0;
    return ((uint32_t)round - written) % ROUNDS;
}

static uint32_t youth(const rowmap *m, uint32_t cell, uint64_t round, uint32_t limit)
{
    return limit - (uint32_t)min_u64(aging_age(m, cell, round), limit);
}

static void begin_pass(aging *a, const rowmap *m, uint32_t limit)
{
    a->sorted = a->pass > 0 && (!a->disordered || limit >> (a->pass - 1) == 0);
    a->pass++;
    a->cell = m->rows.oldest;
    a->left = m->rows.count;
}

/* A radix sort, which needs no memory and can stop anywhere. */
bool aging_sort_some(aging *a, rowmap *m, uint64_t round, uint32_t limit, uint64_t most)
{
    for (; !a->sorted && most > 0; most--) {
        if (a->left == 0) {
            begin_pass(a, m, limit);
            continue;
        }
        uint32_t cell = a->cell, key = youth(m, cell, round, limit);
        a->cell = cell_after(&m->rows, cell);
        a->left--;
        if (a->pass == 1)
            a->disordered |= a->left > 0 && youth(m, a->cell, round, limit) < key;
        else if (key >> (a->pass - 2) & 1 && !rowmap_update(m, cell))
            return false;
    }
    return true;
}
