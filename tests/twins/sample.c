#include "tests/twins/sample.h"

#include "base/util.h"

#include <math.h>
#include <string.h>

/* SplitMix64. */
uint64_t sample_bits(uint64_t *seed)
{
    uint64_t z = *seed += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

static double bell(uint64_t bits)
{
    double sum = 0;
    for (; bits > 0; bits >>= 16)
        sum += (double)(bits & 0xffff);
    return sum / 0xffff - 2;
}

static void fill_float(uint64_t bits, sample_kind kind, gkv_dtype dtype, uint8_t *element)
{
    static const double ties[] = {0, -0.0, 0, 0, 0.25, 0.5, -0.5, 1, -1};
    const double max = dtypes[dtype].max_finite;
    const double edges[] = {0, -0.0, 0x1p-149, -0x1p-24, max, -max, INFINITY, -INFINITY, NAN};
    const size_t size = dtype_size(dtype);

    memcpy(element, &bits, size);
    if (kind == SAMPLE_BELL)
        dtype_store(dtype, element, 0, bell(bits));
    else if (kind == SAMPLE_TIES)
        dtype_store(dtype, element, 0, ties[bits % COUNT_OF(ties)]);
    else if (kind == SAMPLE_TINY)
        element[size - 1] &= 0x80;
    else if (kind == SAMPLE_FINITE && !isfinite(dtype_load(dtype, element, 0)))
        element[size - 1] &= 0xbf;
    else if (kind == SAMPLE_HOSTILE && bits % 3 == 0)
        dtype_store(dtype, element, 0, edges[bits / 3 % COUNT_OF(edges)]);
}

void sample_fill(uint64_t *seed, sample_kind kind, gkv_dtype dtype, void *data, size_t len)
{
    for (size_t i = 0; i < len; i++) {
        uint8_t *element = (uint8_t *)data + i * dtype_size(dtype);
        uint64_t bits = sample_bits(seed);
        if (dtypes[dtype].is_float)
            fill_float(bits, kind, dtype, element);
        else if (dtype == GKV_DTYPE_BOOL)
            *element = bits & 1;
        else
            memcpy(element, &bits, dtype_size(dtype));
    }
}
