/* Statistics of a tensor, gathered piece by piece. */
#pragma once

#include "math/dtype.h"

/* Zeroed, it has seen nothing. min, max and the sums cover the finite elements. */
typedef struct summary {
    uint64_t finite, zeros, nans, infinities;
    double min, max, sum, sum_squares;
} summary;

void summary_add(summary *s, gkv_dtype dtype, const void *data, size_t len);
void summary_merge(summary *s, const summary *other);

/* Fills all of `out` but its histogram. With no finite element, min, max and mean are NaN. */
void summary_finish(const summary *s, gkv_summary *out);

/* Counts the finite elements into bins that divide [min, max] evenly; the outer bins take the rest.
 */
void summary_histogram(uint64_t bins[GKV_HISTOGRAM_BINS], double min, double max, gkv_dtype dtype,
                       const void *data, size_t len);
