/* Which state an optimizer keeps at which index. Checkpoints depend on these numbers. */
#pragma once

#include "math/optimizer.h"

enum { SGD_BUFFER };
enum { ADAM_MEAN, ADAM_SQUARE, ADAM_PEAK };
enum { ADAGRAD_SUM };
enum { RMSPROP_SQUARE, RMSPROP_BUFFER, RMSPROP_MEAN };
enum { FTRL_Z, FTRL_N };

/* optimizer_states(), inline so that a loop is compiled without the states that it cannot have. */
static inline unsigned states_used(optimizer_id id, const double *hyper)
{
    switch (id) {
    case OPTIMIZER_SGD:
        return hyper[HYPER_MOMENTUM] != 0 ? 1 << SGD_BUFFER : 0;
    case OPTIMIZER_ADAM:
    case OPTIMIZER_ADAMW:
        return 1 << ADAM_MEAN | 1 << ADAM_SQUARE | (hyper[HYPER_AMSGRAD] != 0) << ADAM_PEAK;
    case OPTIMIZER_ADAGRAD:
        return 1 << ADAGRAD_SUM;
    case OPTIMIZER_RMSPROP:
        return 1 << RMSPROP_SQUARE | (hyper[HYPER_MOMENTUM] != 0) << RMSPROP_BUFFER |
               (hyper[HYPER_CENTERED] != 0) << RMSPROP_MEAN;
    case OPTIMIZER_FTRL:
        return 1 << FTRL_Z | 1 << FTRL_N;
    default:
        return 0;
    }
}
