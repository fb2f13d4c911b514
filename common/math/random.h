/* Numbers that depend on a seed and an id alone, and have the same bits on every CPU. Saved tables
 * depend on them, so they are fixed for good. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* SplitMix64's finalizer: a bijection in which every bit of the result depends on every bit. */
static inline uint64_t random_mix(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

/* A longer array begins with the elements of a shorter one. */
void random_uniform(uint64_t seed, uint64_t id, float bound, float *out, size_t len);
void random_normal(uint64_t seed, uint64_t id, float deviation, float *out, size_t len);
