/* The primitives of vector.h for AVX2 with F16C. */
#pragma once

#include <immintrin.h>

#define LOW_HALF(v) _mm256_castsi256_si128((__m256i)(v))
#define HIGH_HALF(v) _mm256_extracti128_si256((__m256i)(v), 1)

INLINE vf32 v_widen_f16(vu16 v)
{
    return _mm256_cvtph_ps((__m128i)v);
}

INLINE vu16 v_narrow_f16(vf32 v)
{
    return (vu16)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

INLINE vu32 v_widen_u16(vu16 v)
{
    return (vu32)_mm256_cvtepu16_epi32((__m128i)v);
}

INLINE vu16 v_narrow_u16(vu32 v)
{
    return (vu16)_mm_packus_epi32(LOW_HALF(v), HIGH_HALF(v));
}

INLINE vf32 v_widen_i8(vi8 v)
{
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(BITS_AS(int64_t, v))));
}

INLINE vi8 v_narrow_i8(vi32 v)
{
    __m128i words = _mm_packs_epi32(LOW_HALF(v), HIGH_HALF(v));
    return BITS_AS(vi8, _mm_cvtsi128_si64(_mm_packs_epi16(words, words)));
}

INLINE vf32 v_sqrt(vf32 v)
{
    return _mm256_sqrt_ps(v);
}

INLINE vf32 v_clamp(vf32 v, vf32 low, vf32 high)
{
    return _mm256_min_ps(_mm256_max_ps(v, low), high);
}

INLINE vi32 v_max(vi32 a, vi32 b)
{
    return (vi32)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

INLINE int32_t v_max_across(vi32 v)
{
    __m128i four = _mm_max_epi32(LOW_HALF(v), HIGH_HALF(v));
    __m128i two = _mm_max_epi32(four, _mm_srli_si128(four, 8));
    return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_srli_si128(two, 4)));
}

INLINE int32_t v_sum_across(vi32 v)
{
    return v[0] + v[1] + v[2] + v[3] + v[4] + v[5] + v[6] + v[7];
}

INLINE uint32_t v_mask_to_bits(vi32 mask)
{
    return (uint32_t)_mm256_movemask_ps((__m256)mask);
}

INLINE vi32 v_bits_to_mask(uint32_t bits)
{
    const vu32 lane_bit = {1, 2, 4, 8, 16, 32, 64, 128};
    return (lane_bit & bits) == lane_bit;
}
