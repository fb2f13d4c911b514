/* What a key should hold, worked out plainly.
 *
 * Every tensor repeats after PERIOD elements, a prime, so the model needs only that many and values
 * that land in another chunk still show. */
#pragma once

#include "tests/sim/plan.h"

#define PERIOD 31

typedef union pattern {
    float f32[PERIOD];
    double f64[PERIOD];
    uint8_t bytes[PERIOD * sizeof(double)];
} pattern;

/* What one rank gave to one step of a key. */
typedef struct deed {
    bool made, skips;
    uint32_t rank;
    double weight;      /* 0 if it brings nothing */
    uint32_t values[2]; /* name the patterns of its tensors: a second one is merged in, unless 0 */
} deed;

typedef struct model {
    bool exists;
    uint64_t version, steps;
    double lr;
    pattern value, master, states[OPTIMIZER_MAX_STATES];
} model;

void pattern_make(const key_plan *k, uint32_t name, pattern *out);

/* A new tensor for the key, which repeats `values`. */
gkv_tensor tensor_new(const key_plan *k, const pattern *values);

gkv_tensor block_of(gkv_tensor all, uint32_t rank, uint32_t ranks);

/* Whether the tensor's chunk or row repeats `values`, if it begins at that element of the key. */
bool unit_matches(const key_plan *k, gkv_tensor t, uint64_t unit, const pattern *values,
                  uint64_t origin);

/* Takes a step, with these deeds in rank order. */
void model_apply(model *m, const key_plan *k, const step *s, const deed **deeds, size_t count);
