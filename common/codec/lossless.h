/* Lossless compression by zstd, with the bytes of each element sorted into planes: the plane of
 * signs and exponents shrinks well, and those of low mantissa bits not at all. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Contexts and scratch space for one thread, allocated on first use. */
typedef struct lossless lossless;

lossless *lossless_new(void);
void lossless_free(lossless *z);

/* Compresses elements of `width` bytes (1, 2, 4 or 8) into `out`, which has room for `in_bytes`.
 * Returns the new size, or 0 if it would not be smaller or memory ran out. */
size_t lossless_compress(lossless *z, const uint8_t *in, size_t in_bytes, size_t width,
                         uint8_t *out);

/* Allocates what expanding up to `bytes` needs, so that a failure of that means corrupt input. */
bool lossless_reserve(lossless *z, size_t bytes);

/* Returns the original size, or 0 if the input is corrupt or that size is above `out_capacity`. */
size_t lossless_expand(lossless *z, const uint8_t *in, size_t in_bytes, uint8_t *out,
                       size_t out_capacity);
