/* The primitives of vector.h in plain C. */
#pragma once

INLINE vf32 v_widen_f16(vu16 v)
{
    return f16_widen(v);
}

INLINE vu16 v_narrow_f16(vf32 v)
{
    return f16_narrow(v);
}

INLINE vu32 v_widen_u16(vu16 v)
{
    return v;
}

INLINE vu16 v_narrow_u16(vu32 v)
{
    return (vu16)v;
}

INLINE vf32 v_widen_i8(vi8 v)
{
    return v;
}

INLINE vi8 v_narrow_i8(vi32 v)
{
    return (vi8)v;
}

INLINE vf32 v_sqrt(vf32 v)
{
    return sqrtf(v);
}

INLINE vf32 v_clamp(vf32 v, vf32 low, vf32 high)
{
    v = v > low ? v : low;
    return v < high ? v : high;
}

INLINE vi32 v_max(vi32 a, vi32 b)
{
    return a > b ? a : b;
}

INLINE int32_t v_max_across(vi32 v)
{
    return v;
}

INLINE int32_t v_sum_across(vi32 v)
{
    return v;
}

INLINE uint32_t v_mask_to_bits(vi32 mask)
{
    return mask & 1;
}

INLINE vi32 v_bits_to_mask(uint32_t bits)
{
    return -(vi32)(bits & 1);
}
