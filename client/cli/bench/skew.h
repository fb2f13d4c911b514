/* The ids of a benchmark's table, and drawing them as unevenly as real ones come. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define SKEW_MAX_ROWS 2000000000

/* The ids of different indexes differ, and are scattered over all 64 bits. */
uint64_t skew_id(uint64_t index);

/* Draws among the ids of the first `rows` indexes. The chance of the k-th most frequent is the area
 * under x^-exponent from k to k + 1, as in Zipf's law, so an exponent of 0 draws evenly. Advances
 * `*state`, which may start anywhere. */
void skew_draw(uint64_t rows, double exponent, uint64_t *state, uint64_t *ids, size_t count);
