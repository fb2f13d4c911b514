#include "math/optimizer.h"

#include "base/util.h"
#include "tests/twins/sample.h"

#include <criterion/criterion.h>
#include <float.h>
#include <math.h>
#include <string.h>

TestSuite(optimizer, .timeout = 60);

#define LEN 37

static uint64_t seed = 1;

/* One element, by the algorithms as torch.optim's manual and McMahan et al. (2013) state them. */
typedef struct model {
    double w, buffer, mean, square, peak, z;
} model;

static double sgd_direction(model *m, const double *h, double g, int t)
{
    const double mu = h[HYPER_MOMENTUM];
    if (mu == 0)
        return g;
    m->buffer = t == 1 ? g : mu * m->buffer + (1 - h[HYPER_DAMPENING]) * g;
    return h[HYPER_NESTEROV] ? g + mu * m->buffer : m->buffer;
}

static double adam_direction(model *m, const double *h, double g, int t)
{
    const double b1 = h[HYPER_BETA1], b2 = h[HYPER_BETA2];
    m->mean = b1 * m->mean + (1 - b1) * g;
    m->square = b2 * m->square + (1 - b2) * g * g;
    m->peak = fmax(m->peak, m->square);
    double v = (h[HYPER_AMSGRAD] ? m->peak : m->square) / (1 - pow(b2, t));
    return m->mean / (1 - pow(b1, t)) / (sqrt(v) + h[HYPER_EPS]);
}

static double rmsprop_direction(model *m, const double *h, double g)
{
    const double a = h[HYPER_ALPHA];
    m->square = a * m->square + (1 - a) * g * g;
    m->mean = h[HYPER_CENTERED] ? a * m->mean + (1 - a) * g : 0;
    double scaled = g / (sqrt(m->square - m->mean * m->mean) + h[HYPER_EPS]);
    return m->buffer = h[HYPER_MOMENTUM] * m->buffer + scaled;
}

static double ftrl_weight(model *m, const double *h, double g)
{
    m->z += g - (sqrt(m->square + g * g) - sqrt(m->square)) / h[HYPER_LR] * m->w;
    m->square += g * g;
    if (fabs(m->z) <= h[HYPER_L1])
        return 0;
    return -(m->z - copysign(h[HYPER_L1], m->z)) /
           ((h[HYPER_BETA] + sqrt(m->square)) / h[HYPER_LR] + h[HYPER_L2]);
}

static double next_weight(optimizer_id id, model *m, const double *h, double gradient, int t)
{
    const double lr = h[HYPER_LR], decay = h[HYPER_WEIGHT_DECAY] * m->w;
    const double plain = h[HYPER_MAXIMIZE] ? -gradient : gradient, g = plain + decay;
    switch (id) {
    case OPTIMIZER_SGD:
        return m->w - lr * sgd_direction(m, h, g, t);
    case OPTIMIZER_ADAM:
        return m->w - lr * adam_direction(m, h, g, t);
    case OPTIMIZER_ADAMW:
        return m->w - lr * decay - lr * adam_direction(m, h, plain, t);
    case OPTIMIZER_ADAGRAD:
        m->square += g * g;
        return m->w - lr / (1 + (t - 1) * h[HYPER_LR_DECAY]) * g /
                          (sqrt(m->square + h[HYPER_INITIAL_ACCUMULATOR_VALUE]) + h[HYPER_EPS]);
    case OPTIMIZER_RMSPROP:
        return m->w - lr * rmsprop_direction(m, h, g);
    case OPTIMIZER_FTRL:
        return ftrl_weight(m, h, g);
    default:
        return m->w + g;
    }
}

/* A step and all the memory for it. States that it does not use are NULL. */
typedef struct rig {
    optimizer_step step;
    double hyper[HYPER_COUNT];
    double weights[LEN], gradient[LEN], states[OPTIMIZER_MAX_STATES][LEN];
} rig;

/* Sets the hyperparameters that `changed` has bits for, and leaves the others at their defaults. */
static void rig_init(rig *r, optimizer_id id, gkv_dtype dtype, uint64_t changed)
{
    static const double others[HYPER_COUNT] = {
        [HYPER_LR] = 0.05,       [HYPER_MOMENTUM] = 0.8,
        [HYPER_DAMPENING] = 0.3, [HYPER_WEIGHT_DECAY] = 0.1,
        [HYPER_BETA1] = 0.7,     [HYPER_BETA2] = 0.9,
        [HYPER_EPS] = 0.01,      [HYPER_LR_DECAY] = 0.2,
        [HYPER_ALPHA] = 0.9,     [HYPER_L1] = 1.5,
        [HYPER_L2] = 2,          [HYPER_BETA] = 0.5,
        [HYPER_NESTEROV] = 1,    [HYPER_INITIAL_ACCUMULATOR_VALUE] = 0.4,
        [HYPER_AMSGRAD] = 1,     [HYPER_CENTERED] = 1,
        [HYPER_MAXIMIZE] = 1,
    };
    *r = (rig){{id, r->hyper, 1, true, dtype, dtypes[dtype].max_finite, r->weights,
                .gradient = r->gradient, .len = LEN}};
    for (int i = 0; i < HYPER_COUNT; i++)
        r->hyper[i] =
            (changed & optimizers[id].hypers) >> i & 1 ? others[i] : optimizers[id].defaults[i];
    sample_fill(&seed, SAMPLE_BELL, dtype, r->weights, LEN);
    sample_fill(&seed, SAMPLE_BELL, dtype, r->gradient, LEN);
    for (int s = 0; s < OPTIMIZER_MAX_STATES; s++) {
        r->step.states[s] = optimizer_states(id, r->hyper) >> s & 1 ? r->states[s] : NULL;
        for (size_t i = 0; i < LEN; i++)
            dtype_store(dtype, r->states[s], i, optimizer_initial_state(id, r->hyper, s));
    }
}

static void check_50_steps(optimizer_id id, gkv_dtype dtype, uint64_t changed, double tolerance)
{
    rig r;
    model models[LEN];
    rig_init(&r, id, dtype, changed);
    for (size_t i = 0; i < LEN; i++)
        models[i] = (model){dtype_load(dtype, r.weights, i)};
    for (int t = 1; t <= 50; t++, r.step.step++, r.step.new_states = false) {
        sample_fill(&seed, SAMPLE_BELL, dtype, r.gradient, LEN);
        bool ok = optimizer_apply(kernels_scalar(), &r.step);
        for (size_t i = 0; i < LEN; i++) {
            model *m = &models[i];
            m->w = next_weight(id, m, r.hyper, dtype_load(dtype, r.gradient, i), t);
            double got = dtype_load(dtype, r.weights, i);
            if (!ok || !(fabs(got - m->w) <= tolerance * (1 + fabs(m->w))))
                cr_assert_fail("%s in %s, hypers %#x, step %d: %.17g, not %.17g",
                               optimizers[id].name, dtypes[dtype].name, (unsigned)changed, t, got,
                               m->w);
        }
    }
}

Test(optimizer, follows_its_formula_with_every_mix_of_hyperparameters)
{
    for (optimizer_id id = OPTIMIZER_SGD; id < OPTIMIZER_COUNT; id++) {
        for (uint32_t mix = 0; mix <= optimizers[id].hypers; mix++) {
            if (mix & ~optimizers[id].hypers)
                continue;
            check_50_steps(id, GKV_DTYPE_F32, mix, 1e-4);
            check_50_steps(id, GKV_DTYPE_F64, mix, 1e-12);
        }
    }
}

Test(optimizer, momentum_turned_on_later_starts_from_the_gradient)
{
    rig r;
    rig_init(&r, OPTIMIZER_SGD, GKV_DTYPE_F64, 1 << HYPER_MOMENTUM | 1 << HYPER_DAMPENING);
    r.step.step = 9;
    cr_assert(optimizer_apply(kernels_best(), &r.step));
    cr_assert_arr_eq(r.states[0], r.gradient, sizeof r.gradient);
}

static void check_refusal(optimizer_id id, gkv_dtype dtype, double gradient, double limit)
{
    const size_t bad = LEN - 2;
    rig r;
    rig_init(&r, id, dtype, 1 << HYPER_MOMENTUM | 1 << HYPER_AMSGRAD | 1 << HYPER_CENTERED);
    r.step.limit = limit;
    dtype_store(dtype, r.gradient, bad, gradient);
    const rig before = r;
    cr_assert_not(optimizer_apply(kernels_best(), &r.step), "%s", optimizers[id].name);
    for (size_t i = 0; i < LEN; i++) {
        bool kept = dtype_load(dtype, r.weights, i) == dtype_load(dtype, before.weights, i);
        for (int s = 0; s < OPTIMIZER_MAX_STATES; s++)
            kept &= dtype_load(dtype, r.states[s], i) == dtype_load(dtype, before.states[s], i);
        if (kept != (i == bad))
            cr_assert_fail("%s, element %zu", optimizers[id].name, i);
    }
}

Test(optimizer, only_the_element_that_overflows_keeps_what_it_had)
{
    for (gkv_dtype dtype = GKV_DTYPE_F32; dtype <= GKV_DTYPE_F64; dtype++) {
        const double max = dtypes[dtype].max_finite;
        for (optimizer_id id = OPTIMIZER_SGD; id < OPTIMIZER_COUNT; id++) {
            check_refusal(id, dtype, NAN, max);
            check_refusal(id, dtype, -INFINITY, INFINITY);
        }
        check_refusal(OPTIMIZER_ADAGRAD, dtype, max / 2, max); /* only the state overflows */
        check_refusal(OPTIMIZER_SGD, dtype, 1e9, F16_MAX);
    }
}

Test(optimizer, lanes_past_the_end_do_not_count_as_overflow)
{
    rig r;
    rig_init(&r, OPTIMIZER_ADAGRAD, GKV_DTYPE_F32, 0);
    r.hyper[HYPER_EPS] = 0; /* they compute 0 / 0 */
    cr_assert(optimizer_apply(kernels_best(), &r.step));
}

Test(optimizer, add_wraps_integers)
{
    int32_t weights[] = {INT32_MAX, 5};
    const optimizer_step step = {.id = OPTIMIZER_ADD,
                                 .hyper = optimizers[OPTIMIZER_ADD].defaults,
                                 .dtype = GKV_DTYPE_I32,
                                 .weights = weights,
                                 .gradient = (int32_t[]){1, -7},
                                 .len = 2};
    cr_assert(optimizer_apply(kernels_best(), &step));
    cr_assert(weights[0] == INT32_MIN && weights[1] == -2);
}

static const char *objection(optimizer_id id, uint64_t changed, hyper_id which, double value)
{
    rig r;
    rig_init(&r, id, GKV_DTYPE_F32, changed);
    r.hyper[which] = value;
    const char *why = optimizer_check(id, r.hyper);
    return why ? why : "";
}

Test(optimizer, check_names_what_is_wrong)
{
    for (optimizer_id id = 0; id < OPTIMIZER_COUNT; id++)
        cr_assert_null(optimizer_check(id, optimizers[id].defaults));
    cr_assert_str_eq(objection(OPTIMIZER_SGD, 0, HYPER_LR, 0), "");
    cr_assert_str_eq(objection(OPTIMIZER_SGD, 0, HYPER_LR, NAN),
                     "lr must be finite and not negative");
    cr_assert_str_eq(objection(OPTIMIZER_SGD, 0, HYPER_NESTEROV, 1),
                     "nesterov needs momentum above 0");
    cr_assert_str_eq(objection(OPTIMIZER_SGD, UINT64_MAX, HYPER_LR, 1),
                     "nesterov needs dampening of 0");
    cr_assert_str_eq(objection(OPTIMIZER_ADAM, 0, HYPER_BETA2, 1),
                     "beta2 must be at least 0 and below 1");
    cr_assert_str_eq(objection(OPTIMIZER_FTRL, 0, HYPER_LR, 0), "ftrl needs lr above 0");
}
