/* Vectors of LANES 32-bit elements, so that a loop is written once for every instruction set.
 *
 * C's operators work on them, lane by lane, and a scalar operand stands for itself in every lane.
 * With no set selected (see build.mk) a vector is a plain C scalar. Nothing here approximates or
 * fuses an operation, which is why all sets give the same bits. */
#pragma once

#include "math/dtype.h"
#include "math/half.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

#if defined(VECTOR_AVX512)
#define LANES 16
#define ISA_NAME(name) name##_avx512
#define ISA_HEADER "math/vector_avx512.h"
#elif defined(VECTOR_AVX2)
#define LANES 8
#define ISA_NAME(name) name##_avx2
#define ISA_HEADER "math/vector_avx2.h"
#elif defined(VECTOR_NEON)
#define LANES 4
#define ISA_NAME(name) name##_neon
#define ISA_HEADER "math/vector_neon.h"
#else
#define LANES 1
#define ISA_NAME(name) name##_scalar
#define ISA_HEADER "math/vector_scalar.h"
#endif

/* WHERE() makes a mask of a comparison: all ones in the lanes where it holds, and 0 elsewhere. */
#if LANES > 1
#define VECTOR_OF_BYTES(bytes) __attribute__((vector_size(bytes)))
#define WHERE(comparison) (comparison)
#else
#define VECTOR_OF_BYTES(bytes)
#define WHERE(comparison) (-(comparison))
#endif
#define FULL_VECTOR VECTOR_OF_BYTES(4 * LANES)

/* How many elements of a type fill such a vector. */
#define LANES_OF(type) (LANES > 1 ? (size_t)4 * LANES / sizeof(type) : 1)

typedef float vf32 FULL_VECTOR;
typedef int32_t vi32 FULL_VECTOR;
typedef uint32_t vu32 FULL_VECTOR;
typedef double vf64 FULL_VECTOR; /* these two have half as many lanes */
typedef int64_t vi64 FULL_VECTOR;
typedef uint16_t vu16 VECTOR_OF_BYTES(2 * LANES);
typedef int8_t vi8 VECTOR_OF_BYTES(LANES);

/* What each set provides. Narrowing takes values that fit. */
INLINE vf32 v_widen_f16(vu16 v);
INLINE vu16 v_narrow_f16(vf32 v);
INLINE vu32 v_widen_u16(vu16 v);
INLINE vu16 v_narrow_u16(vu32 v);
INLINE vf32 v_widen_i8(vi8 v);
INLINE vi8 v_narrow_i8(vi32 v);
INLINE vf32 v_sqrt(vf32 v);
INLINE vf32 v_clamp(vf32 v, vf32 low, vf32 high); /* a quiet NaN gives `low` */
INLINE vi32 v_max(vi32 a, vi32 b);
INLINE int32_t v_max_across(vi32 v);
INLINE int32_t v_sum_across(vi32 v);
INLINE uint32_t v_mask_to_bits(vi32 mask); /* lane i is bit i */
INLINE vi32 v_bits_to_mask(uint32_t bits); /* of the low LANES bits */

#include ISA_HEADER

/* Copy less than a vector, and touch no memory beyond it. Loading leaves the rest zero. */
#ifndef HAVE_MASKED_MOVES
INLINE vi32 v_load_part(const void *from, size_t bytes)
{
    vi32 v = {0};
    memcpy(&v, from, bytes);
    return v;
}

INLINE void v_store_part(void *to, vi32 v, size_t bytes)
{
    memcpy(to, &v, bytes);
}
#endif

/* Runs the statement for elements [at, at + n) of `len`, `step` at a time. It is expanded twice, so
 * that n is a constant for all but the last, short step. */
#define FOR_STEPS(at, n, len, step, ...) FOR_STEPS_AS("GCC unroll 1", at, n, len, step, __VA_ARGS__)

/* The same a vector at a time, unrolled, for a short statement. */
#define FOR_VECTORS(at, n, len, ...) FOR_STEPS_AS("GCC unroll 4", at, n, len, LANES, __VA_ARGS__)

#define FOR_STEPS_AS(pragma, at, n, len, step, ...)                                                \
    do {                                                                                           \
        const size_t at##_rest = (len) % (step), at##_whole = (len)-at##_rest;                     \
        _Pragma(pragma) for (size_t at = 0; at < at##_whole; at += (step))                         \
        {                                                                                          \
            const size_t n = (step);                                                               \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        if (at##_rest > 0) {                                                                       \
            size_t at = at##_whole, n = at##_rest;                                                 \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    } while (0)

/* Fills `*v`, a vector of any type, from `bytes` unaligned bytes and then zeros. */
INLINE void v_read(void *v, size_t v_bytes, const void *from, size_t bytes)
{
    if (LANES == 1 || bytes == v_bytes) {
        memcpy(v, from, v_bytes);
    } else {
        vi32 part = v_load_part(from, bytes);
        memcpy(v, &part, v_bytes);
    }
}

INLINE void v_write(void *to, size_t bytes, const void *v, size_t v_bytes)
{
    if (LANES == 1 || bytes == v_bytes) {
        memcpy(to, v, v_bytes);
    } else {
        vi32 part = {0};
        memcpy(&part, v, v_bytes);
        v_store_part(to, part, bytes);
    }
}

/* Move elements [at, at + n) of an array of `type` into or out of the variable `v`. */
#define V_READ(v, type, array, at, n)                                                              \
    v_read(&(v), sizeof(v), (const char *)(array) + (at) * sizeof(type), (n) * sizeof(type))
#define V_WRITE(v, type, array, at, n)                                                             \
    v_write((char *)(array) + (at) * sizeof(type), (n) * sizeof(type), &(v), sizeof(v))

#define V_SPLAT(type, value) ((value) - (type){0})

/* `yes` where the mask is set and `no` elsewhere. All three have lanes of one size. */
#define V_SELECT(type, mask, yes, no)                                                              \
    BITS_AS(type, (__typeof__(mask))(((mask)&BITS_AS(__typeof__(mask), yes)) |                     \
                                     (~(mask)&BITS_AS(__typeof__(mask), no))))

INLINE vf32 v_load(const float *array, size_t at, size_t n)
{
    vf32 v;
    V_READ(v, float, array, at, n);
    return v;
}

INLINE void v_store(float *array, size_t at, size_t n, vf32 v)
{
    V_WRITE(v, float, array, at, n);
}

/* The bits of |v|. As integers they sort like the magnitudes, with NaN above infinity. */
INLINE vi32 v_magnitude(vf32 v)
{
    return BITS_AS(vi32, v) & F32_MAGNITUDE;
}

INLINE vf32 v_abs(vf32 v)
{
    return BITS_AS(vf32, v_magnitude(v));
}

/* Loads f32, f16 or bf16. */
INLINE vf32 v_load_as(gkv_dtype dtype, const void *array, size_t at, size_t n)
{
    if (dtype == GKV_DTYPE_F32)
        return v_load(array, at, n);
    vu16 half;
    V_READ(half, uint16_t, array, at, n);
    return dtype == GKV_DTYPE_F16 ? v_widen_f16(half) : BITS_AS(vf32, v_widen_u16(half) << 16);
}

/* The largest f32 that is not above `limit`, which is not negative. */
INLINE float f32_at_most(double limit)
{
    float nearest = limit < FLT_MAX ? (float)limit : FLT_MAX;
    return nearest > limit ? BITS_AS(float, BITS_AS(int32_t, nearest) - 1) : nearest;
}
