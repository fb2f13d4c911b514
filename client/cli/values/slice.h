/* NumPy's basic indexing: "3", "0:2, -5:", "[..., ::2]". */
#pragma once

#include "base/option.h"

/* The indexes that are chosen in one dimension: start, start + step, ... */
typedef struct axis {
    int64_t start, step;
    uint64_t count;
    uint64_t stride; /* elements between neighbours in this dimension */
} axis;

/* A dimension with a single index has gone into `base`. */
typedef struct slice {
    uint64_t base;
    uint32_t ndim;
    axis axes[GKV_MAX_DIMS];
} slice;

/* NULL chooses all. As in NumPy, a range is cut to fit and an index must be within its dimension.
 */
gkv_status slice_parse(slice *out, const char *text, const shape *dims, fault *err);

shape slice_shape(const slice *s);
uint64_t slice_len(const slice *s);

/* How far the axis's index-th choice is from the start of its dimension, in elements. */
static inline uint64_t axis_offset(const axis *a, uint64_t index)
{
    return (uint64_t)(a->start + (int64_t)index * a->step) * a->stride;
}

/* The shortest run of the tensor that holds all of the slice. */
void slice_extent(const slice *s, uint64_t *first, uint64_t *len);
