#include "client/cli/bench/data.h"

#include "base/util.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* Under a codec, ranks send multiples of one pattern. Nothing then cancels, so the order of a sum
 * cannot tip a sign or a threshold, and a lost contribution still shows. */
#define MULTIPLES 4

/* Types other than f32 sum zeros and ones, from few enough ranks that even i8 is exact. */
#define COUNTING_RANKS 100

static uint64_t random_bits(const dataset *d, int rank, uint64_t index)
{
    uint64_t x = index + ((d->seed * GKV_MAX_RANKS + (uint64_t)rank + 1) * 0x9e3779b97f4a7c15);
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
    return x ^ x >> 32;
}

/* Bell-shaped within (-2, 2), with a full mantissa, so that zstd gains no more than on gradients.
 */
static float bell(uint64_t bits)
{
    int32_t sum = (int32_t)((bits & 0x1fffff) + (bits >> 21 & 0x1fffff) + (bits >> 43));
    return (float)(sum - 0x300000) * (2.0f / 0x300000);
}

static inline float f32_value(const dataset *d, int rank, uint64_t index)
{
    if (data_is_lossy(d))
        return bell(random_bits(d, 0, index)) * (float)(1 + rank % MULTIPLES) / 2;
    return bell(random_bits(d, rank, index));
}

static double value(const dataset *d, gkv_dtype dtype, int rank, uint64_t index)
{
    if (dtype == GKV_DTYPE_F32)
        return f32_value(d, rank, index);
    return rank < COUNTING_RANKS && random_bits(d, rank, index) & 1;
}

void data_fill(const dataset *d, int rank, uint64_t first, gkv_tensor out)
{
    if (out.dtype == GKV_DTYPE_F32)
        for (uint64_t i = 0; i < out.len; i++)
            ((float *)out.data)[i] = f32_value(d, rank, first + i);
    else
        for (uint64_t i = 0; i < out.len; i++)
            dtype_store(out.dtype, out.data, i, value(d, out.dtype, rank, first + i));
}

void data_poison(gkv_tensor out)
{
    memset(out.data, 0xff, out.len * dtype_size(out.dtype));
}

static void pass_through(const codec_params *codec, float *values, size_t len)
{
    if (codec->id == CODEC_NONE)
        return;
    uint8_t encoded[CODEC_CHUNK_ELEMS * 8 + 64]; /* more than an index and a value for each */
    codec_encode(kernels_best(), codec, values, NULL, len, encoded);
    codec_decode(kernels_best(), codec->id, encoded, codec_encoded_bytes(codec, len), values, len);
}

static uint64_t check_lossy_chunk(const dataset *d, uint64_t first, const float *result, size_t len)
{
    float sum[CODEC_CHUNK_ELEMS] = {0}, part[CODEC_CHUNK_ELEMS], largest = 0;
    for (int rank = 0; rank < d->ranks && rank < MULTIPLES; rank++) {
        data_fill(d, rank, first, GKV_F32(part, len));
        pass_through(&d->push_codec, part, len);
        uint64_t alike = ceil_div((uint64_t)(d->ranks - rank), MULTIPLES);
        for (size_t i = 0; i < len; i++)
            sum[i] += part[i] * (float)alike;
    }
    pass_through(&d->pull_codec, sum, len);

    /* A sum in another order may round to the neighbouring step of bf16 or int8. The steps of int4
     * are as wide as a rank's share, so only a few values may take one. */
    const bool coarse = d->pull_codec.id == CODEC_INT4;
    for (size_t i = 0; i < len; i++)
        largest = fmaxf(largest, fabsf(sum[i]));
    uint64_t wrong = 0, stepped = 0, nonzero = 0;
    for (size_t i = 0; i < len; i++) {
        const float off = fabsf(result[i] - sum[i]);
        nonzero += sum[i] != 0;
        if (off <= largest / 100)
            continue;
        if (coarse && off <= largest / 6)
            stepped++;
        else
            wrong++;
    }
    return wrong + (stepped > nonzero / 100 + 1 ? stepped : 0);
}

static uint64_t check_f32_chunk(const dataset *d, uint64_t first, const float *result, size_t len)
{
    uint64_t wrong = 0;
    for (size_t i = 0; i < len; i++) {
        double sum = 0, magnitude = 0;
        for (int rank = 0; rank < d->ranks; rank++) {
            double term = f32_value(d, rank, first + i);
            sum += term;
            magnitude += fabs(term);
        }
        /* The most that rounding can add up to, in any order. */
        wrong += !(fabs(result[i] - sum) <= magnitude * (d->ranks - 1) * FLT_EPSILON);
    }
    return wrong;
}

uint64_t data_check_sum(const dataset *d, uint64_t first, gkv_tensor result)
{
    uint64_t wrong = 0;
    if (result.dtype == GKV_DTYPE_F32) {
        for (uint64_t at = 0; at < result.len; at += CODEC_CHUNK_ELEMS)
            wrong += (data_is_lossy(d) ? check_lossy_chunk : check_f32_chunk)(
                d, first + at, (const float *)result.data + at,
                min_u64(result.len - at, CODEC_CHUNK_ELEMS));
        return wrong;
    }
    for (uint64_t i = 0; i < result.len; i++) {
        double sum = 0;
        for (int rank = 0; rank < d->ranks; rank++)
            sum += value(d, result.dtype, rank, first + i);
        if (result.dtype == GKV_DTYPE_BOOL)
            wrong += ((const uint8_t *)result.data)[i] != (sum > 0);
        else
            wrong += dtype_load(result.dtype, result.data, i) != sum;
    }
    return wrong;
}

uint64_t data_check_copy(const dataset *d, int rank, uint64_t first, gkv_tensor result)
{
    uint64_t wrong = 0;
    for (uint64_t i = 0; i < result.len; i++)
        wrong +=
            dtype_load(result.dtype, result.data, i) != value(d, result.dtype, rank, first + i);
    return wrong;
}

uint64_t data_check_finite(gkv_tensor result)
{
    uint64_t wrong = 0;
    for (uint64_t i = 0; i < result.len; i++)
        wrong += !isfinite(dtype_load(result.dtype, result.data, i));
    return wrong;
}
