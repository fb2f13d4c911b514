#include "slot/stamps.h"

#include "base/util.h"

#include <stdlib.h>
#include <string.h>

enum { BLOCK_CELLS = 64 };

void stamps_fini(stamps *s)
{
    free(s->of_cell);
    free(s->of_block);
}

static size_t capacity_for(const stamps *s, uint64_t cells)
{
    return cells <= s->capacity ? s->capacity
                                : ceil_div(cells + cells / 8, BLOCK_CELLS) * BLOCK_CELLS;
}

uint64_t stamps_bytes(const stamps *s, uint64_t cells)
{
    size_t capacity = capacity_for(s, cells);
    return (capacity + capacity / BLOCK_CELLS) * sizeof(uint32_t);
}

/* A large calloc() touches no page, so a large table's first stamps do not hold up its lane. */
static bool grow(uint32_t **numbers, size_t count, size_t wanted)
{
    uint32_t *more =
        *numbers ? realloc(*numbers, wanted * sizeof *more) : calloc(wanted, sizeof *more);
    if (!more)
        return false;
    if (*numbers)
        memset(more + count, 0, (wanted - count) * sizeof *more);
    *numbers = more;
    return true;
}

bool stamps_reserve(stamps *s, uint64_t cells)
{
    size_t capacity = capacity_for(s, cells);
    if (capacity > s->capacity &&
        (!grow(&s->of_cell, s->capacity, capacity) ||
         !grow(&s->of_block, s->capacity / BLOCK_CELLS, capacity / BLOCK_CELLS)))
        return false;
    s->capacity = capacity;
    return true;
}

void stamps_set(stamps *s, uint32_t cell, uint32_t stamp)
{
    s->of_cell[cell] = s->of_block[cell / BLOCK_CELLS] = stamp;
}

uint32_t stamps_find_above(const stamps *s, uint64_t bound, uint32_t first, uint32_t end)
{
    for (uint64_t cell = first, last = min_u64(end, s->capacity); cell < last; cell++) {
        if (s->of_block[cell / BLOCK_CELLS] <= bound)
            cell |= BLOCK_CELLS - 1;
        else if (s->of_cell[cell] > bound)
            return (uint32_t)cell;
    }
    return end;
}
