/* A sum of squares whose bits depend neither on the CPU nor on how the values are shared out.
 *
 * Each chunk is summed in a fixed order, and the chunks' sums are added exactly, as integers. */
#pragma once

#include "gradkv.h"

/* Limb i counts units of 2^(32 i), less the exponent of the least double. The last is beyond any.
 */
#define SQUARES_LIMBS 68

/* Zeroed, it is 0. It has room for 2^31 chunks. */
typedef struct squares {
    uint64_t limbs[SQUARES_LIMBS];
} squares;

/* Adds those of one chunk of f32 or f64 values, each divided by `divisor`. */
void squares_add(squares *s, gkv_dtype dtype, const void *values, size_t len, double divisor);

/* The square root of the sum, which is infinite if a value was not finite. */
double squares_norm(const squares *s);
