/* One f16 or bf16 to f32 and back, rounding to nearest even. A NaN stays a NaN. */
#pragma once

#include <stdint.h>
#include <string.h>

/* The same bits as another type of the same size. */
#define BITS_AS(type, value)                                                                       \
    (*(type *)memcpy(&(type){0}, (__typeof__(value)[1]){value}, sizeof(type)))

#define F32_MAGNITUDE 0x7fffffff /* all bits but the sign */
#define F32_INFINITY 0x7f800000
#define F16_REBIAS ((uint32_t)(127 - 15) << 23) /* between the exponents of f32 and f16 */

static inline float f16_widen(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff, bits;
    if (rest >= 0x7c00)
        bits = F32_INFINITY | rest << 13 | (rest > 0x7c00 ? 0x400000 : 0);
    else if (rest >= 0x400)
        bits = (rest << 13) + F16_REBIAS;
    else
        bits = BITS_AS(uint32_t, (float)rest * 0x1p-24f);
    return BITS_AS(float, sign | bits);
}

static inline uint16_t f16_narrow(float value)
{
    uint32_t bits = BITS_AS(uint32_t, value), rest = bits & F32_MAGNITUDE, half;
    float magnitude = BITS_AS(float, rest);
    if (rest > F32_INFINITY)
        half = 0x7e00 | (rest >> 13 & 0x3ff);
    else if (magnitude >= 0x1p16f)
        half = 0x7c00;
    else if (magnitude >= 0x1p-14f)
        half = (rest - F16_REBIAS + 0xfff + (rest >> 13 & 1)) >> 13;
    else /* The last place of 0.5 is that of an f16 denormal, so the addition does the rounding. */
        half = BITS_AS(uint32_t, magnitude + 0.5f) & 0x7ff;
    return (uint16_t)((bits >> 16 & 0x8000) | half);
}

static inline float bf16_widen(uint16_t half)
{
    return BITS_AS(float, (uint32_t)half << 16);
}

static inline uint16_t bf16_narrow(float value)
{
    uint32_t bits = BITS_AS(uint32_t, value);
    if ((bits & F32_MAGNITUDE) > F32_INFINITY)
        return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
