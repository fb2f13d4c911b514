/* The primitives of vector.h for 64-bit Arm. */
#pragma once

#include <arm_neon.h>

INLINE vf32 v_widen_f16(vu16 v)
{
    return (vf32)vcvt_f32_f16(vreinterpret_f16_u16((uint16x4_t)v));
}

INLINE vu16 v_narrow_f16(vf32 v)
{
    return (vu16)vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)v));
}

INLINE vu32 v_widen_u16(vu16 v)
{
    return (vu32)vmovl_u16((uint16x4_t)v);
}

INLINE vu16 v_narrow_u16(vu32 v)
{
    return (vu16)vmovn_u32((uint32x4_t)v);
}

INLINE vf32 v_widen_i8(vi8 v)
{
    int16x8_t words = vmovl_s8(vcreate_s8(BITS_AS(uint32_t, v)));
    return (vf32)vcvtq_f32_s32(vmovl_s16(vget_low_s16(words)));
}

INLINE vi8 v_narrow_i8(vi32 v)
{
    int16x4_t words = vmovn_s32((int32x4_t)v);
    int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
    return BITS_AS(vi8, vget_lane_u32(vreinterpret_u32_s8(bytes), 0));
}

INLINE vf32 v_sqrt(vf32 v)
{
    return (vf32)vsqrtq_f32((float32x4_t)v);
}

INLINE vf32 v_clamp(vf32 v, vf32 low, vf32 high)
{
    return (vf32)vminq_f32(vmaxnmq_f32((float32x4_t)v, (float32x4_t)low), (float32x4_t)high);
}

INLINE vi32 v_max(vi32 a, vi32 b)
{
    return (vi32)vmaxq_s32((int32x4_t)a, (int32x4_t)b);
}

INLINE int32_t v_max_across(vi32 v)
{
    return vmaxvq_s32((int32x4_t)v);
}

INLINE int32_t v_sum_across(vi32 v)
{
    return vaddvq_s32((int32x4_t)v);
}

INLINE uint32_t v_mask_to_bits(vi32 mask)
{
    return (uint32_t)v_sum_across(mask & (vi32){1, 2, 4, 8});
}

INLINE vi32 v_bits_to_mask(uint32_t bits)
{
    return (vi32)vtstq_u32(vdupq_n_u32(bits), (uint32x4_t){1, 2, 4, 8});
}
