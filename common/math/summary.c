#include "math/summary.h"

#include <math.h>

void summary_add(summary *s, gkv_dtype dtype, const void *data, size_t len)
{
    summary piece = {.min = INFINITY, .max = -INFINITY};
    for (size_t i = 0; i < len; i++) {
        double value = dtype_load(dtype, data, i);
        if (!isfinite(value)) {
            piece.nans += isnan(value) != 0;
            piece.infinities += isinf(value) != 0;
            continue;
        }
        piece.finite++;
        piece.zeros += value == 0;
        piece.min = value < piece.min ? value : piece.min;
        piece.max = value > piece.max ? value : piece.max;
        piece.sum += value;
        piece.sum_squares += value * value;
    }
    summary_merge(s, &piece);
}

void summary_merge(summary *s, const summary *other)
{
    if (other->finite > 0) {
        s->min = s->finite > 0 ? fmin(s->min, other->min) : other->min;
        s->max = s->finite > 0 ? fmax(s->max, other->max) : other->max;
    }
    s->finite += other->finite;
    s->zeros += other->zeros;
    s->nans += other->nans;
    s->infinities += other->infinities;
    s->sum += other->sum;
    s->sum_squares += other->sum_squares;
}

void summary_finish(const summary *s, gkv_summary *out)
{
    bool any = s->finite > 0;
    out->min = any ? s->min : NAN;
    out->max = any ? s->max : NAN;
    out->mean = any ? s->sum / (double)s->finite : NAN;
    out->norm = sqrt(s->sum_squares);
    out->zeros = s->zeros;
    out->nans = s->nans;
    out->infinities = s->infinities;
}

void summary_histogram(uint64_t bins[GKV_HISTOGRAM_BINS], double min, double max, gkv_dtype dtype,
                       const void *data, size_t len)
{
    const double half_range = max / 2 - min / 2; /* max - min may overflow */
    for (size_t i = 0; i < len; i++) {
        double value = dtype_load(dtype, data, i);
        if (!isfinite(value))
            continue;
        /* NaN when min, max and the value are all equal, which goes in the first bin. */
        double place = (value / 2 - min / 2) / half_range * GKV_HISTOGRAM_BINS;
        if (place >= GKV_HISTOGRAM_BINS)
            bins[GKV_HISTOGRAM_BINS - 1]++;
        else
            bins[place > 0 ? (size_t)place : 0]++;
    }
}
