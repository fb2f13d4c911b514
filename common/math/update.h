/* The optimizers' formulas, written once for both widths of float. The including file defines:
 *
 *     number         float or double
 *     real, mask     a vector of numbers, and of integers of their size
 *     NUMBER_MAX     the largest finite number
 *     root(), magnitude()   of a real
 *     any_of(m, n)   whether one of the first n lanes of a mask is set
 *
 * Whatever does not depend on the element is worked out first, in double. */
#pragma once

#include "math/states.h"

/* What a formula reads and changes. */
typedef struct element {
    real weight, gradient;
    real state[OPTIMIZER_MAX_STATES];
} element;

typedef struct factors {
    number sign, weight_decay; /* the gradient becomes sign * gradient + weight_decay * weight */
    number lr, eps, momentum;
    number gain;                     /* sgd: 1 - dampening; adam: 1 - beta1 */
    number square_keep, square_gain; /* of the running mean of squares */
    number shrink, unbias;           /* adam */
    number per_lr, l1, l2, beta;     /* ftrl */
    bool nesterov, first;            /* sgd */
    unsigned states;
} factors;

typedef void formula(const factors *f, element *e);

INLINE bool uses(const factors *f, int state)
{
    return f->states >> state & 1;
}

INLINE real descent(const factors *f, const element *e)
{
    return f->sign * e->gradient + f->weight_decay * e->weight;
}

INLINE void sgd(const factors *f, element *e)
{
    real g = descent(f, e), *buffer = &e->state[SGD_BUFFER];
    if (uses(f, SGD_BUFFER)) {
        *buffer = f->first ? g : f->momentum * *buffer + f->gain * g;
        g = f->nesterov ? g + f->momentum * *buffer : *buffer;
    }
    e->weight -= f->lr * g;
}

INLINE void adam(const factors *f, element *e)
{
    real g = descent(f, e), *mean = &e->state[ADAM_MEAN], *peak = &e->state[ADAM_PEAK];
    real square = f->square_keep * e->state[ADAM_SQUARE] + f->square_gain * g * g;
    *mean += f->gain * (g - *mean);
    e->state[ADAM_SQUARE] = square;
    if (uses(f, ADAM_PEAK)) {
        mask grew = WHERE(square > *peak);
        square = *peak = V_SELECT(real, grew, square, *peak);
    }
    e->weight = f->shrink * e->weight - f->lr * (*mean / (root(square) * f->unbias + f->eps));
}

INLINE void adagrad(const factors *f, element *e)
{
    real g = descent(f, e);
    e->state[ADAGRAD_SUM] += g * g;
    e->weight -= f->lr * (g / (root(e->state[ADAGRAD_SUM]) + f->eps));
}

INLINE void rmsprop(const factors *f, element *e)
{
    real g = descent(f, e), *mean = &e->state[RMSPROP_MEAN], *buffer = &e->state[RMSPROP_BUFFER];
    real square = f->square_keep * e->state[RMSPROP_SQUARE] + f->square_gain * g * g;
    e->state[RMSPROP_SQUARE] = square;
    if (uses(f, RMSPROP_MEAN)) {
        *mean += f->square_gain * (g - *mean);
        square -= *mean * *mean;
    }
    g /= root(square) + f->eps;
    if (uses(f, RMSPROP_BUFFER))
        g = *buffer = f->momentum * *buffer + g;
    e->weight -= f->lr * g;
}

INLINE void ftrl(const factors *f, element *e)
{
    real g = e->gradient, old_root = root(e->state[FTRL_N]);
    real new_root = root(e->state[FTRL_N] += g * g);
    real z = e->state[FTRL_Z] += g - (new_root - old_root) * f->per_lr * e->weight;
    mask positive = WHERE(z > 0), active = WHERE(magnitude(z) > f->l1);
    real pull = V_SELECT(real, positive, f->l1 - z, -f->l1 - z);
    real weight = pull / ((f->beta + new_root) * f->per_lr + f->l2);
    e->weight = V_SELECT(real, active, weight, (real){0});
}

INLINE void add(const factors *f, element *e)
{
    (void)f;
    e->weight += e->gradient;
}

/* Runs the statement for each state i in use. Unrolled, so that the states stay in registers. */
#define FOR_STATES(f, statement)                                                                   \
    _Pragma("GCC unroll 3") for (int i = 0; i < OPTIMIZER_MAX_STATES; i++) if (uses(f, i))         \
    {                                                                                              \
        statement;                                                                                 \
    }

/* Updates elements [at, at + n), and says whether all of them could be. */
INLINE bool update_vector(formula *apply, const factors *f, const optimizer_step *s, number limit,
                          size_t at, size_t n)
{
    element old = {0};
    V_READ(old.weight, number, s->weights, at, n);
    V_READ(old.gradient, number, s->gradient, at, n);
    FOR_STATES(f, V_READ(old.state[i], number, s->states[i], at, n));

    element e = old;
    apply(f, &e);

    mask good = WHERE(magnitude(e.weight) <= limit);
    FOR_STATES(f, good &= WHERE(magnitude(e.state[i]) <= NUMBER_MAX));
    bool refused = any_of(~good, n);
    if (__builtin_expect(refused, false)) {
        e.weight = V_SELECT(real, good, e.weight, old.weight);
        FOR_STATES(f, e.state[i] = V_SELECT(real, good, e.state[i], old.state[i]));
    }

    V_WRITE(e.weight, number, s->weights, at, n);
    FOR_STATES(f, V_WRITE(e.state[i], number, s->states[i], at, n));
    return !refused;
}

INLINE bool update_all(formula *apply, const factors *f, const optimizer_step *step, number limit)
{
    const optimizer_step s = *step; /* so that the stores cannot alias its pointers */
    bool all = true;
    FOR_STEPS(at, n, s.len, LANES, all &= update_vector(apply, f, &s, limit, at, n));
    return all;
}

/* By squaring, because the last bit of pow() depends on the C library and the CPU. */
static double power(double base, uint64_t exponent)
{
    double result = 1;
    for (; exponent > 0; exponent >>= 1) {
        if (exponent & 1)
            result *= base;
        base *= base;
    }
    return result;
}

INLINE bool update(const optimizer_step *step, number limit)
{
    const double *h = step->hyper, lr = h[HYPER_LR];
    factors f = {
        .sign = h[HYPER_MAXIMIZE] != 0 ? -1 : 1,
        .weight_decay = (number)h[HYPER_WEIGHT_DECAY],
        .lr = (number)lr,
        .eps = (number)h[HYPER_EPS],
        .momentum = (number)h[HYPER_MOMENTUM],
        .shrink = 1,
    };
    switch (step->id) {
    case OPTIMIZER_SGD:
        f.states = states_used(OPTIMIZER_SGD, h);
        f.gain = (number)(1 - h[HYPER_DAMPENING]);
        f.nesterov = h[HYPER_NESTEROV] != 0;
        f.first = step->new_states || step->step == 1;
        return update_all(sgd, &f, step, limit);
    case OPTIMIZER_ADAMW:
        f.shrink = (number)(1 - lr * h[HYPER_WEIGHT_DECAY]);
        f.weight_decay = 0;
        __attribute__((fallthrough));
    case OPTIMIZER_ADAM:
        f.states = states_used(OPTIMIZER_ADAM, h);
        f.gain = (number)(1 - h[HYPER_BETA1]);
        f.square_keep = (number)h[HYPER_BETA2];
        f.square_gain = (number)(1 - h[HYPER_BETA2]);
        f.lr = (number)(lr / (1 - power(h[HYPER_BETA1], step->step)));
        f.unbias = (number)(1 / sqrt(1 - power(h[HYPER_BETA2], step->step)));
        return update_all(adam, &f, step, limit);
    case OPTIMIZER_ADAGRAD:
        f.states = states_used(OPTIMIZER_ADAGRAD, h);
        f.lr = (number)(lr / (1 + (double)(step->step - 1) * h[HYPER_LR_DECAY]));
        return update_all(adagrad, &f, step, limit);
    case OPTIMIZER_RMSPROP:
        f.states = states_used(OPTIMIZER_RMSPROP, h);
        f.square_keep = (number)h[HYPER_ALPHA];
        f.square_gain = (number)(1 - h[HYPER_ALPHA]);
        return update_all(rmsprop, &f, step, limit);
    case OPTIMIZER_FTRL:
        f.states = states_used(OPTIMIZER_FTRL, h);
        f.per_lr = (number)(1 / lr);
        f.l1 = (number)h[HYPER_L1];
        f.l2 = (number)h[HYPER_L2];
        f.beta = (number)h[HYPER_BETA];
        return update_all(ftrl, &f, step, limit);
    case OPTIMIZER_ADD:
        return update_all(add, &f, step, limit);
    default:
        return true;
    }
}
