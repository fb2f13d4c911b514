/* What int8 and int4 share: the elements of a block travel as whole multiples of its scale. */
#pragma once

#include "codec/chunk.h"
#include "math/vector.h"

/* Adding this to a small float rounds it to nearest even, and leaves the integer in the low bits.
 */
#define ROUNDER 0x1.8p23f

typedef struct steps {
    float scale, inverse;
} steps;

/* The steps that make the largest magnitude of a block `max_code`. */
INLINE steps steps_of(const float *values, size_t len, float max_code)
{
    vi32 peak = {0};
    FOR_VECTORS(at, n, len, peak = v_max(peak, v_magnitude(v_load(values, at, n))));
    const float scale = BITS_AS(float, v_max_across(peak)) / max_code;
    if (scale < FLT_MIN) /* its inverse could overflow; the block waits in the residual */
        return (steps){0, 0};
    return (steps){scale, 1 / scale};
}

INLINE vf32 nearest_whole(vf32 v)
{
    return (v + ROUNDER) - ROUNDER;
}

/* Returns the codes of elements [at, at + n), and leaves in them what the codes do not carry. */
INLINE vf32 steps_take(steps s, float *values, size_t at, size_t n)
{
    fetch_ahead(values, at);
    const vf32 v = v_load(values, at, n), codes = nearest_whole(v * s.inverse);
    v_store(values, at, n, v - codes * s.scale);
    return codes;
}

/* Whole numbers from -128 to 127, a byte each. */
INLINE void put_codes(uint8_t *out, size_t at, size_t n, vf32 codes)
{
    vi8 bytes = v_narrow_i8(BITS_AS(vi32, codes + ROUNDER) - BITS_AS(int32_t, ROUNDER));
    V_WRITE(bytes, int8_t, out, at, n);
}

INLINE vf32 get_codes(const uint8_t *in, size_t at, size_t n)
{
    vi8 bytes;
    V_READ(bytes, int8_t, in, at, n);
    return v_widen_i8(bytes);
}
