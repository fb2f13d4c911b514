/* Optimizers, with the formulas of torch.optim. They keep no memory of their own. */
#pragma once

#include "math/kernels.h"

typedef enum optimizer_id {
    OPTIMIZER_NONE,
    OPTIMIZER_SGD,
    OPTIMIZER_ADAM,
    OPTIMIZER_ADAMW,
    OPTIMIZER_ADAGRAD,
    OPTIMIZER_RMSPROP,
    OPTIMIZER_FTRL,
    OPTIMIZER_ADD,
    OPTIMIZER_COUNT,
} optimizer_id;

/* Flags are 0 or 1. Those before HYPER_FIRST_FIXED may change between steps. */
typedef enum hyper_id {
    HYPER_LR,
    HYPER_MOMENTUM,
    HYPER_DAMPENING,
    HYPER_WEIGHT_DECAY,
    HYPER_BETA1,
    HYPER_BETA2,
    HYPER_EPS,
    HYPER_LR_DECAY,
    HYPER_ALPHA,
    HYPER_L1,
    HYPER_L2,
    HYPER_BETA,
    HYPER_INITIAL_ACCUMULATOR_VALUE,
    HYPER_NESTEROV,
    HYPER_AMSGRAD,
    HYPER_CENTERED,
    HYPER_MAXIMIZE,
    HYPER_COUNT,
    HYPER_FIRST_FIXED = HYPER_INITIAL_ACCUMULATOR_VALUE,
} hyper_id;

typedef struct optimizer_info {
    const char *name;
    uint32_t hypers;              /* bit i: it takes hyper_id i */
    double defaults[HYPER_COUNT]; /* PyTorch's */
} optimizer_info;

extern const optimizer_info optimizers[OPTIMIZER_COUNT];

#define OPTIMIZER_MAX_STATES 3

/* Bit i: with these hyperparameters it uses states[i]. A state keeps its index whatever they are.
 */
unsigned optimizer_states(optimizer_id id, const double *hyper);

/* What every element of a state starts as. */
double optimizer_initial_state(optimizer_id id, const double *hyper, int index);

/* NULL, or why the hyperparameters do not go together: "nesterov needs momentum above 0". */
const char *optimizer_check(optimizer_id id, const double *hyper);

typedef struct optimizer_step {
    optimizer_id id;
    const double *hyper;
    uint64_t step;   /* 1 for the key's first update */
    bool new_states; /* the states were made for this step, as when momentum is first turned on */
    gkv_dtype dtype; /* f32 or f64, of all the arrays; `add` also takes integers, which wrap */
    double limit;    /* the largest magnitude that a weight may reach */
    void *weights;
    void *states[OPTIMIZER_MAX_STATES];
    const void *gradient;
    size_t len;
} optimizer_step;

/* Updates weights and states in place. An element whose new weight would be beyond the limit, or
 * whose new weight or state would not be finite, keeps all that it had. False if there was one. */
bool optimizer_apply(const kernels *k, const optimizer_step *step);
