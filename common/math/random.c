/* The last bits of log(), sin() and cos() depend on the C library and the CPU, so series stand in
 * for them here. They are good to about six digits. */
#include "math/random.h"

#include "base/util.h"

#include <math.h>
#include <string.h>

#define GOLDEN_GAMMA 0x9e3779b97f4a7c15

/* Loops of a fixed length, which compilers vectorize. */
enum { PAIRS = 8, BLOCK = 2 * PAIRS };

static uint64_t stream_of(uint64_t seed, uint64_t id)
{
    return random_mix(random_mix(seed + GOLDEN_GAMMA) ^ id);
}

static inline void draw(uint64_t *stream, uint32_t high[PAIRS], uint32_t low[PAIRS])
{
    for (int i = 0; i < PAIRS; i++) {
        uint64_t bits = random_mix(*stream += GOLDEN_GAMMA);
        high[i] = (uint32_t)(bits >> 32);
        low[i] = (uint32_t)bits;
    }
}

/* Between -1 and 1, from the upper 24 bits. */
static inline float centered(uint32_t bits)
{
    return (float)((int32_t)(bits >> 8) * 2 + 1 - (1 << 24)) * 0x1p-24f;
}

static inline float logarithm(float x)
{
    enum { ROOT_OF_HALF = 0x3f3504f3, ONE = 0x3f800000 };
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits += ONE - ROOT_OF_HALF;
    float exponent = (float)((bits >> 23) - 127), mantissa;
    bits = (bits & 0x7fffff) + ROOT_OF_HALF;
    memcpy(&mantissa, &bits, sizeof mantissa);
    float s = (mantissa - 1) / (mantissa + 1), q = s * s;
    return exponent * 0.69314718f + s * (2 + q * (2 / 3.0f + q * (2 / 5.0f + q * (2 / 7.0f))));
}

/* These two are for angles within a quarter turn of 0. */
static inline float sine(float x)
{
    float q = x * x;
    return x * (1 - q * (1 / 6.0f - q * (1 / 120.0f - q * (1 / 5040.0f - q * (1 / 362880.0f)))));
}

static inline float cosine(float x)
{
    float q = x * x, tail = 1 / 720.0f - q * (1 / 40320.0f - q * (1 / 3628800.0f));
    return 1 - q * (1 / 2.0f - q * (1 / 24.0f - q * tail));
}

void random_uniform(uint64_t seed, uint64_t id, float bound, float *out, size_t len)
{
    uint64_t stream = stream_of(seed, id);
    for (size_t at = 0; at < len; at += BLOCK) {
        uint32_t bits[BLOCK];
        float block[BLOCK];
        draw(&stream, bits, bits + PAIRS);
        for (int i = 0; i < BLOCK; i++)
            block[i] = bound * centered(bits[i]);
        memcpy(out + at, block, min_u64(BLOCK, len - at) * sizeof *out);
    }
}

/* Box and Muller's method. */
void random_normal(uint64_t seed, uint64_t id, float deviation, float *out, size_t len)
{
    uint64_t stream = stream_of(seed, id);
    for (size_t at = 0; at < len; at += BLOCK) {
        uint32_t high[PAIRS], low[PAIRS];
        float block[BLOCK];
        draw(&stream, high, low);
        for (int i = 0; i < PAIRS; i++) {
            float share = (float)(int32_t)(high[i] >> 1 | 1) * 0x1p-31f;
            float radius = deviation * sqrtf(-2 * logarithm(share));
            float angle = 1.57079633f * centered(low[i]);
            float side = (float)((int32_t)(low[i] & 2) - 1);
            block[i] = radius * sine(angle);
            block[PAIRS + i] = radius * side * cosine(angle);
        }
        memcpy(out + at, block, min_u64(BLOCK, len - at) * sizeof *out);
    }
}
