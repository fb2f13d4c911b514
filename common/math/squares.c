#include "math/squares.h"

#include <float.h>
#include <math.h>

enum { LANES = 8, LIMB_BITS = 32, LEAST_EXPONENT = DBL_MIN_EXP - DBL_MANT_DIG };

typedef double doubles __attribute__((vector_size(2 * sizeof(double))));

static inline doubles two_at(gkv_dtype dtype, const void *values, size_t at)
{
    const float *narrow = values;
    const double *wide = values;
    return dtype == GKV_DTYPE_F32 ? (doubles){narrow[at], narrow[at + 1]}
                                  : (doubles){wide[at], wide[at + 1]};
}

static inline double sum_chunk(gkv_dtype dtype, const void *values, size_t len)
{
    doubles sums[LANES / 2] = {0};
    size_t at = 0;
    for (; at + LANES <= len; at += LANES) {
#pragma GCC unroll 4
        for (size_t i = 0; i < LANES / 2; i++) {
            doubles two = two_at(dtype, values, at + 2 * i);
            sums[i] += two * two;
        }
    }
    doubles both = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    double sum = both[0] + both[1];
    for (; at < len; at++) {
        double one =
            dtype == GKV_DTYPE_F32 ? ((const float *)values)[at] : ((const double *)values)[at];
        sum += one * one;
    }
    return sum;
}

static void add_exactly(squares *s, double value)
{
    if (!isfinite(value)) {
        s->limbs[SQUARES_LIMBS - 1]++;
        return;
    }
    int exponent;
    frexp(value, &exponent);
    int shift = exponent < DBL_MIN_EXP ? 0 : exponent - DBL_MIN_EXP;
    uint64_t units = (uint64_t)ldexp(value, -LEAST_EXPONENT - shift);
    uint64_t *limb = &s->limbs[shift / LIMB_BITS], upper = units >> (LIMB_BITS - shift % LIMB_BITS);
    limb[0] += (uint32_t)(units << shift % LIMB_BITS);
    limb[1] += (uint32_t)upper;
    limb[2] += upper >> LIMB_BITS;
}

void squares_add(squares *s, gkv_dtype dtype, const void *values, size_t len, double divisor)
{
    double sum = dtype == GKV_DTYPE_F32 ? sum_chunk(GKV_DTYPE_F32, values, len)
                                        : sum_chunk(GKV_DTYPE_F64, values, len);
    add_exactly(s, sum / divisor / divisor);
}

double squares_norm(const squares *s)
{
    double sum = 0;
    for (int i = 0; i < SQUARES_LIMBS; i++)
        sum += ldexp((double)s->limbs[i], i * LIMB_BITS + LEAST_EXPONENT);
    return sqrt(sum);
}
