#include "math/optimizer.h"

#include "math/loops.h"
#include "math/states.h"

#include <float.h>

#define TAKES(name) ((uint32_t)1 << HYPER_##name)
#define TORCH_HYPERS (TAKES(LR) | TAKES(WEIGHT_DECAY) | TAKES(MAXIMIZE))
#define ADAM_HYPERS (TORCH_HYPERS | TAKES(BETA1) | TAKES(BETA2) | TAKES(EPS) | TAKES(AMSGRAD))
#define ADAM_DEFAULTS                                                                              \
    [HYPER_LR] = 1e-3, [HYPER_BETA1] = 0.9, [HYPER_BETA2] = 0.999, [HYPER_EPS] = 1e-8

const optimizer_info optimizers[OPTIMIZER_COUNT] = {
    [OPTIMIZER_NONE] = {"none"},
    [OPTIMIZER_SGD] = {"sgd",
                       TORCH_HYPERS | TAKES(MOMENTUM) | TAKES(DAMPENING) | TAKES(NESTEROV),
                       {[HYPER_LR] = 1e-3}},
    [OPTIMIZER_ADAM] = {"adam", ADAM_HYPERS, {ADAM_DEFAULTS}},
    [OPTIMIZER_ADAMW] = {"adamw", ADAM_HYPERS, {ADAM_DEFAULTS, [HYPER_WEIGHT_DECAY] = 1e-2}},
    [OPTIMIZER_ADAGRAD] = {"adagrad",
                           TORCH_HYPERS | TAKES(EPS) | TAKES(LR_DECAY) |
                               TAKES(INITIAL_ACCUMULATOR_VALUE),
                           {[HYPER_LR] = 1e-2, [HYPER_EPS] = 1e-10}},
    [OPTIMIZER_RMSPROP] = {"rmsprop",
                           TORCH_HYPERS | TAKES(EPS) | TAKES(ALPHA) | TAKES(MOMENTUM) |
                               TAKES(CENTERED),
                           {[HYPER_LR] = 1e-2, [HYPER_ALPHA] = 0.99, [HYPER_EPS] = 1e-8}},
    [OPTIMIZER_FTRL] = {"ftrl",
                        TAKES(LR) | TAKES(L1) | TAKES(L2) | TAKES(BETA),
                        {[HYPER_LR] = 0.1, [HYPER_BETA] = 1}},
    [OPTIMIZER_ADD] = {"add"},
};

#define NOT_NEGATIVE(name)                                                                         \
    {                                                                                              \
        DBL_MAX, name " must be finite and not negative"                                           \
    }
#define BELOW_1(name)                                                                              \
    {                                                                                              \
        1 - DBL_EPSILON / 2, name " must be at least 0 and below 1"                                \
    }
#define UP_TO_1(name)                                                                              \
    {                                                                                              \
        1, name " must be from 0 to 1"                                                             \
    }

static const struct {
    double max;
    const char *rule;
} ranges[HYPER_COUNT] = {
    [HYPER_LR] = NOT_NEGATIVE("lr"),
    [HYPER_MOMENTUM] = NOT_NEGATIVE("momentum"),
    [HYPER_DAMPENING] = NOT_NEGATIVE("dampening"),
    [HYPER_WEIGHT_DECAY] = NOT_NEGATIVE("weight_decay"),
    [HYPER_BETA1] = BELOW_1("beta1"),
    [HYPER_BETA2] = BELOW_1("beta2"),
    [HYPER_EPS] = NOT_NEGATIVE("eps"),
    [HYPER_LR_DECAY] = NOT_NEGATIVE("lr_decay"),
    [HYPER_ALPHA] = UP_TO_1("alpha"),
    [HYPER_L1] = NOT_NEGATIVE("l1"),
    [HYPER_L2] = NOT_NEGATIVE("l2"),
    [HYPER_BETA] = NOT_NEGATIVE("beta"),
    [HYPER_INITIAL_ACCUMULATOR_VALUE] = NOT_NEGATIVE("initial_accumulator_value"),
    [HYPER_NESTEROV] = UP_TO_1("nesterov"),
    [HYPER_AMSGRAD] = UP_TO_1("amsgrad"),
    [HYPER_CENTERED] = UP_TO_1("centered"),
    [HYPER_MAXIMIZE] = UP_TO_1("maximize"),
};

unsigned optimizer_states(optimizer_id id, const double *hyper)
{
    return states_used(id, hyper);
}

double optimizer_initial_state(optimizer_id id, const double *hyper, int index)
{
    bool is_sum = id == OPTIMIZER_ADAGRAD && index == ADAGRAD_SUM;
    return is_sum ? hyper[HYPER_INITIAL_ACCUMULATOR_VALUE] : 0;
}

const char *optimizer_check(optimizer_id id, const double *hyper)
{
    for (int i = 0; i < HYPER_COUNT; i++)
        if ((optimizers[id].hypers >> i & 1) && !(hyper[i] >= 0 && hyper[i] <= ranges[i].max))
            return ranges[i].rule;
    if (id == OPTIMIZER_SGD && hyper[HYPER_NESTEROV] != 0) {
        if (hyper[HYPER_MOMENTUM] == 0)
            return "nesterov needs momentum above 0";
        if (hyper[HYPER_DAMPENING] != 0)
            return "nesterov needs dampening of 0";
    }
    if (id == OPTIMIZER_FTRL && hyper[HYPER_LR] == 0)
        return "ftrl needs lr above 0";
    return NULL;
}

bool optimizer_apply(const kernels *k, const optimizer_step *step)
{
    static update_loop *const update_f32[ISA_COUNT] = {ISA_TABLE(update_f32)};
    if (step->dtype == GKV_DTYPE_F32)
        return update_f32[k->isa](step);
    if (step->dtype == GKV_DTYPE_F64)
        return update_f64(step);
    const reduce_input in[] = {{step->weights, step->dtype, 1}, {step->gradient, step->dtype, 1}};
    k->reduce(REDUCE_SUM, step->dtype, step->weights, in, 2, step->len);
    return true;
}
