/* The primitives of vector.h for AVX-512 F, BW, DQ and VL. */
#pragma once

#include <immintrin.h>

INLINE vf32 v_widen_f16(vu16 v)
{
    return _mm512_cvtph_ps((__m256i)v);
}

INLINE vu16 v_narrow_f16(vf32 v)
{
    return (vu16)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

INLINE vu32 v_widen_u16(vu16 v)
{
    return (vu32)_mm512_cvtepu16_epi32((__m256i)v);
}

INLINE vu16 v_narrow_u16(vu32 v)
{
    return (vu16)_mm512_cvtepi32_epi16((__m512i)v);
}

INLINE vf32 v_widen_i8(vi8 v)
{
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32((__m128i)v));
}

INLINE vi8 v_narrow_i8(vi32 v)
{
    return (vi8)_mm512_cvtepi32_epi8((__m512i)v);
}

INLINE vf32 v_sqrt(vf32 v)
{
    return _mm512_sqrt_ps(v);
}

INLINE vf32 v_clamp(vf32 v, vf32 low, vf32 high)
{
    return _mm512_min_ps(_mm512_max_ps(v, low), high);
}

INLINE vi32 v_max(vi32 a, vi32 b)
{
    return (vi32)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

INLINE int32_t v_max_across(vi32 v)
{
    return _mm512_reduce_max_epi32((__m512i)v);
}

INLINE int32_t v_sum_across(vi32 v)
{
    return _mm512_reduce_add_epi32((__m512i)v);
}

INLINE uint32_t v_mask_to_bits(vi32 mask)
{
    return _mm512_movepi32_mask((__m512i)mask);
}

INLINE vi32 v_bits_to_mask(uint32_t bits)
{
    return (vi32)_mm512_movm_epi32((__mmask16)bits);
}

#define HAVE_MASKED_MOVES

INLINE vi32 v_load_part(const void *from, size_t bytes)
{
    return (vi32)_mm512_maskz_loadu_epi8(((uint64_t)1 << bytes) - 1, from);
}

INLINE void v_store_part(void *to, vi32 v, size_t bytes)
{
    _mm512_mask_storeu_epi8(to, ((uint64_t)1 << bytes) - 1, (__m512i)v);
}
