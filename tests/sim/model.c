#include "tests/sim/model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Small integers sum exactly in any order. */
void pattern_make(const key_plan *k, uint32_t name, pattern *out)
{
    dice d = {name};
    for (size_t i = 0; i < PERIOD; i++) {
        double value = k->fractions                      ? between(&d, 1, 1 << 24) / 3e6
                       : k->spec.dtype == GKV_DTYPE_BOOL ? one_in(&d, 4)
                                                         : below(&d, 8);
        dtype_store(k->spec.dtype, out, i, value);
    }
}

gkv_tensor tensor_new(const key_plan *k, const pattern *values)
{
    size_t size = dtype_size(k->spec.dtype), bytes = k->len * size;
    uint8_t *data = malloc(max_u64(bytes, 1));
    REQUIRE(data, "out of memory");
    memcpy(data, values, min_u64(bytes, PERIOD * size));
    for (size_t filled = PERIOD * size; filled < bytes; filled *= 2)
        memcpy(data + filled, data, min_u64(filled, bytes - filled));
    return gkv_tensor_of(k->spec.dtype, data, k->len);
}

gkv_tensor block_of(gkv_tensor all, uint32_t rank, uint32_t ranks)
{
    uint64_t len = all.len / ranks;
    return gkv_tensor_of(all.dtype, (uint8_t *)all.data + rank * len * dtype_size(all.dtype), len);
}

bool unit_matches(const key_plan *k, gkv_tensor t, uint64_t unit, const pattern *values,
                  uint64_t origin)
{
    size_t size = dtype_size(t.dtype), first = unit * k->unit;
    size_t len = min_u64(t.len - first, k->unit);
    const uint8_t *data = (const uint8_t *)t.data + first * size;
    for (size_t i = 0; i < min_u64(len, PERIOD); i++)
        if (memcmp(data + i * size, values->bytes + (origin + first + i) % PERIOD * size, size) !=
            0)
            return false;
    return len <= PERIOD || memcmp(data, data + PERIOD * size, (len - PERIOD) * size) == 0;
}

/* A double rounds a sum, product or quotient of floats as they would have been. */
static double rounded(const key_plan *k, double value)
{
    return dtypes[k->spec.dtype].accumulator == GKV_DTYPE_F32 ? (float)value : value;
}

static double combine(const key_plan *k, double a, double b)
{
    if (k->spec.reduce == REDUCE_MIN)
        return fmin(a, b);
    if (k->spec.reduce == REDUCE_MAX || k->spec.dtype == GKV_DTYPE_BOOL)
        return fmax(a, b);
    return rounded(k, a + b);
}

/* False if the round changes nothing. */
static bool reduce(const key_plan *k, const deed **deeds, size_t count, double *out)
{
    bool weighs = k->spec.reduce == REDUCE_SUM || k->spec.reduce == REDUCE_MEAN;
    double total = 0;
    for (size_t n = 0; n < count; n++) {
        const deed *d = deeds[n];
        if (d->skips)
            return false;
        if (d->weight == 0)
            continue;
        pattern own, merged;
        pattern_make(k, d->values[0], &own);
        if (d->values[1])
            pattern_make(k, d->values[1], &merged);
        for (size_t i = 0; i < PERIOD; i++) {
            double value = dtype_load(k->spec.dtype, &own, i);
            if (d->values[1])
                value = combine(k, value, dtype_load(k->spec.dtype, &merged, i));
            value = weighs ? rounded(k, value * d->weight) : value;
            out[i] = total == 0 ? value : combine(k, out[i], value);
        }
        total += d->weight;
    }
    for (size_t i = 0; total > 0 && k->spec.reduce == REDUCE_MEAN && i < PERIOD; i++)
        out[i] = rounded(k, out[i] / total);
    return total > 0;
}

/* The optimizers' formulas have tests of their own, so this borrows the scalar ones. */
static void optimize(model *m, const key_plan *k, double *values)
{
    gkv_dtype wide = dtypes[k->spec.dtype].accumulator;
    pattern gradient;
    double hyper[HYPER_COUNT];
    memcpy(hyper, k->spec.hyper, sizeof hyper);
    hyper[HYPER_LR] = m->lr;
    for (size_t i = 0; i < PERIOD; i++)
        dtype_store(wide, &gradient, i, values[i]);
    optimizer_step update = {
        .id = k->spec.optimizer,
        .hyper = hyper,
        .step = ++m->steps,
        .dtype = wide,
        .limit = dtypes[k->spec.dtype].max_finite,
        .weights = &m->master,
        .states = {&m->states[0], &m->states[1], &m->states[2]},
        .gradient = &gradient,
        .len = PERIOD,
    };
    optimizer_apply(kernels_scalar(), &update);
    for (size_t i = 0; i < PERIOD; i++)
        values[i] = dtype_load(wide, &m->master, i);
}

static void apply_round(model *m, const key_plan *k, const deed **deeds, size_t count)
{
    double values[PERIOD] = {0};
    if (k->role >= KEY_ALLREDUCE)
        *m = (model){.exists = k->role != KEY_BROADCAST};
    if (!reduce(k, deeds, count, values))
        return;
    m->exists |= k->role == KEY_BROADCAST;
    if (k->spec.optimizer != OPTIMIZER_NONE)
        optimize(m, k, values);
    for (size_t i = 0; i < PERIOD; i++)
        dtype_store(k->spec.dtype, &m->value, i, values[i]);
    m->version++;
}

static void assign(model *m, const key_plan *k, const deed *d)
{
    pattern_make(k, d->values[0], &m->value);
    for (size_t i = 0; i < PERIOD; i++)
        dtype_store(dtypes[k->spec.dtype].accumulator, &m->master, i,
                    dtype_load(k->spec.dtype, &m->value, i));
}

void model_apply(model *m, const key_plan *k, const step *s, const deed **deeds, size_t count)
{
    if (s->kind == STEP_ROUND) {
        apply_round(m, k, deeds, count);
    } else if (count == 0) {
        return;
    } else if (s->kind == STEP_INIT && !m->exists) {
        *m = (model){.exists = true, .lr = k->spec.hyper[HYPER_LR]};
        if (!k->spec.dim)
            assign(m, k, deeds[0]);
    } else if (s->kind == STEP_SET) {
        assign(m, k, deeds[0]);
        m->version++;
    } else if (s->kind == STEP_DELETE) {
        m->exists = false;
    } else if (s->kind == STEP_CONFIGURE) {
        m->lr = s->lr;
    }
}
