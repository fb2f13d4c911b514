/* Seeded chance. */
#pragma once

#include "base/util.h"

#include <stdbool.h>

typedef struct dice {
    uint64_t state;
} dice;

/* SplitMix64. */
static inline uint64_t roll(dice *d)
{
    uint64_t x = d->state += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

/* Dice for one purpose, which roll the same whatever the others do. */
static inline dice dice_for(uint64_t seed, uint64_t purpose)
{
    dice d = {seed};
    return (dice){roll(&d) ^ purpose * 0xd1342543de82ef95};
}

static inline uint32_t below(dice *d, uint64_t bound)
{
    return bound > 0 ? (uint32_t)(roll(d) % bound) : 0;
}

static inline uint32_t between(dice *d, uint32_t low, uint32_t high)
{
    return low + below(d, high - low + 1);
}

static inline bool one_in(dice *d, uint32_t n)
{
    return below(d, n) == 0;
}

/* From `low` to `high`, with every order of magnitude about as likely. */
static inline uint32_t any_scale(dice *d, uint32_t low, uint32_t high)
{
    uint64_t top = (uint64_t)low << between(d, 1, 32 - (uint32_t)__builtin_clz(high / low));
    top = min_u64(top, high);
    return between(d, (uint32_t)max_u64(low, top / 2), (uint32_t)top);
}

#define PICK(d, array) ((array)[below(d, COUNT_OF(array))])
