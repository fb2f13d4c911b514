/* Seeded test data, the same on every machine. */
#pragma once

#include "math/dtype.h"

typedef enum sample_kind {
    SAMPLE_BELL,    /* bell-shaped, from -2 to 2 */
    SAMPLE_TIES,    /* a few small values, and many zeros of both signs */
    SAMPLE_TINY,    /* denormals and their neighbours */
    SAMPLE_FINITE,  /* any finite bits */
    SAMPLE_HOSTILE, /* any bits, and many zeros, denormals, extremes, infinities and NaNs */
    SAMPLE_KINDS,
} sample_kind;

uint64_t sample_bits(uint64_t *seed);

/* Integers get any bits and bools 0 or 1, whatever the kind. */
void sample_fill(uint64_t *seed, sample_kind kind, gkv_dtype dtype, void *data, size_t len);
