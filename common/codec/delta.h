/* Exact deltas between two pages of elements: where they differ, and by how much as integers. So
 * any dtype passes, with its NaNs and signed zeros. docs/dev/formats.md has the byte layout. */
#pragma once

#include "math/kernels.h"

#define DELTA_MAX_BYTES (512 * 1024) /* of a page */

/* Contexts and scratch space for one thread. NULL when out of memory. Nothing else here allocates.
 */
typedef struct delta_coder delta_coder;

delta_coder *delta_coder_new(const kernels *k);
void delta_coder_free(delta_coder *c); /* accepts NULL */

/* `bytes` is a multiple of `width`, which is 1, 2, 4 or 8. Pages need not be aligned. */
typedef struct page_shape {
    uint32_t bytes, width;
} page_shape;

typedef enum delta_kind {
    DELTA_NONE, /* the pages are equal */
    DELTA_SPARSE,
    DELTA_DENSE, /* so much differs that the new page itself is the better thing to send */
} delta_kind;

/* Of DELTA_SPARSE: the bytes, which are fewer than the page's, and last until the coder's next use.
 */
typedef struct delta {
    delta_kind kind;
    const uint8_t *data;
    size_t len;
} delta;

delta delta_encode(delta_coder *c, page_shape s, const void *base, const void *values);

/* The same, and leaves `base` equal to `values`. */
delta delta_advance(delta_coder *c, page_shape s, void *base, const void *values);

/* False if the delta is corrupt, and then the page may hold anything. */
bool delta_apply(delta_coder *c, page_shape s, void *page, const uint8_t *data, size_t len);
