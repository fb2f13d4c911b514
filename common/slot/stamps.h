/* A number for each cell of a rowmap, which only grows, and a quick way to those above a bound. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Zeroed, it has room for none. */
typedef struct stamps {
    uint32_t *of_cell;
    uint32_t *of_block; /* the highest of its cells' */
    size_t capacity;    /* in cells, of whole blocks */
} stamps;

void stamps_fini(stamps *s);

/* The memory that it has, or would have with room for so many cells. */
uint64_t stamps_bytes(const stamps *s, uint64_t cells);

/* New cells have 0. False when out of memory. */
bool stamps_reserve(stamps *s, uint64_t cells);

/* There must be room for the cell, and no other may have a higher stamp. */
void stamps_set(stamps *s, uint32_t cell, uint32_t stamp);

static inline uint32_t stamps_get(const stamps *s, uint32_t cell)
{
    return cell < s->capacity ? s->of_cell[cell] : 0;
}

/* The first cell from `first` on whose stamp is above the bound, or else `end`. */
uint32_t stamps_find_above(const stamps *s, uint64_t bound, uint32_t first, uint32_t end);
