#include "tests/fuzz/rig/mutate.h"

#include "base/hash.h"
#include "tests/fuzz/rig/tamper.h"

static uint64_t below(uint64_t *state, uint64_t bound)
{
    *state = hash_u64(*state, 1);
    return *state % bound;
}

/* Small, or next to a power of two or its negative. */
static uint64_t telling_value(uint64_t *state)
{
    uint64_t near = below(state, 3) - 1, power = (uint64_t)1 << below(state, 64);
    const uint64_t choices[] = {near, below(state, 8), below(state, 80), power + near,
                                near - power};
    return choices[below(state, COUNT_OF(choices))];
}

static step random_tampering(uint64_t *state)
{
    step s = {DO_TAMPER};
    s.who = (uint8_t)below(state, (uint64_t)2 << below(state, 6));
    s.what = (uint8_t)below(state, TAMPERING_COUNT);
    s.with = (uint8_t)below(state, 256);
    s.flags = (uint32_t)below(state, (uint64_t)32 << below(state, 5));
    s.value = telling_value(state);
    return s;
}

static step borrowed_step(uint64_t *state)
{
    const script *from = below(state, 2) ? calm_scripts : rough_scripts;
    size_t count = 1;
    while (from[count].name)
        count++;
    from += below(state, count);
    return from->steps[below(state, from->count)];
}

static void alter(step *s, uint64_t *state, byte_mutator *mutate_bytes)
{
    uint64_t field = below(state, 8);
    if (field == 0)
        s->who = (uint8_t)below(state, 16);
    else if (field == 1)
        s->what = (uint8_t)below(state, 32);
    else if (field == 2)
        s->with = (uint8_t)below(state, 32);
    else if (field == 3)
        s->flags ^= 1U << below(state, 18);
    else if (field == 4)
        s->flags ^= AT_ONCE;
    else if (field == 5)
        s->value = telling_value(state);
    else
        mutate_bytes((uint8_t *)&s->value, sizeof s->value, sizeof s->value);
}

size_t script_mutate(uint8_t *data, size_t len, size_t most, uint64_t seed,
                     byte_mutator *mutate_bytes)
{
    step steps[MOST_STEPS + 1];
    size_t count = min_u64(len / sizeof(step), MOST_STEPS);
    memcpy(steps, data, count * sizeof(step));
    uint64_t choice = below(&seed, count ? 10 : 5);
    if (choice < 6) {
        size_t at = below(&seed, count + 1);
        step added = choice < 3   ? random_tampering(&seed)
                     : choice < 5 ? borrowed_step(&seed)
                                  : steps[below(&seed, count)];
        memmove(steps + at + 1, steps + at, (count++ - at) * sizeof(step));
        steps[at] = added;
    } else if (choice < 7) {
        size_t at = below(&seed, count);
        memmove(steps + at, steps + at + 1, (--count - at) * sizeof(step));
    } else {
        alter(&steps[below(&seed, count)], &seed, mutate_bytes);
    }
    len = min_u64(count, most / sizeof(step)) * sizeof(step);
    memcpy(data, steps, len);
    return len;
}
