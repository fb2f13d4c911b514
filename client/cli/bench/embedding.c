/* The workload of a table under Adagrad: growing it, then pulling and pushing skewed ids. */
#include "client/cli/bench/bench.h"
#include "client/cli/bench/skew.h"
#include "client/cli/command.h"
#include "math/random.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define TABLE "bench/table"

/* With these, a row's first push leaves minus the sign of its gradient. */
#define TABLE_OPTIONS                                                                              \
    "init=zeros optimizer=adagrad lr=1 reduce=sum rowwise=off max_rows=0 admit_after=1 "           \
    "expire_after=0"

typedef struct workbench {
    bench *bench;
    size_t dim, batch, growing_steps;
    uint64_t rows, state;
    uint64_t *ids;
    float *gradients, *weights, *sums, *pulled; /* a row for each id of a batch */
    double *times_us;
} workbench;

/* A function of the id, and far enough from 0 that no codec loses a sign. */
static void fill_gradients(const workbench *w, size_t count)
{
    for (size_t i = 0; i < count; i++)
        random_uniform(0, w->ids[i], 1, w->gradients + i * w->dim, w->dim);
    for (size_t i = 0; i < count * w->dim; i++)
        w->gradients[i] += copysignf(0.5f, w->gradients[i]);
}

static void draw_batch(workbench *w)
{
    skew_draw(w->rows, w->bench->settings->skew, &w->state, w->ids, w->batch);
    fill_gradients(w, w->batch);
}

/* A push lasts until its round has closed, unlike gkv_push_rows(). */
static gkv_op push_op(const workbench *w, size_t count)
{
    return (gkv_op){GKV_PUSH_ROWS, .key = TABLE, .in = GKV_F32(w->gradients, count * w->dim),
                    .ids = w->ids, .id_count = count};
}

static gkv_op pull_op(const workbench *w, size_t count, gkv_array array, float *out)
{
    return (gkv_op){GKV_PULL_ROWS,  .key = TABLE,  .out = GKV_F32(out, count * w->dim),
                    .array = array, .ids = w->ids, .id_count = count};
}

static gkv_status execute(const workbench *w, gkv_op op, fault *err)
{
    return library(gkv_execute(w->bench->kv, &op, 1, NULL), err);
}

/* The steps before the first are the warm-up. */
static gkv_status time_step(const workbench *w, gkv_op op, int64_t step, measurement *m, fault *err)
{
    if (step < 0)
        return execute(w, op, err);
    bench_meter_start(w->bench, m);
    double start_us = bench_now_us();
    TRY(execute(w, op, err));
    m->times_us[step] = bench_now_us() - start_us;
    bench_meter_stop(w->bench, m);
    return GKV_OK;
}

static measurement begin(const workbench *w, const char *name, uint64_t ids)
{
    return (measurement){.name = name,
                         .tensors = 1,
                         .bytes = ids * w->dim * sizeof(float),
                         .bus_factor = 1,
                         .times_us = w->times_us,
                         .ids = ids};
}

/* Each rank pushes its share of the ids, once. */
static gkv_status grow(workbench *w, fault *err)
{
    bench *b = w->bench;
    measurement m = begin(w, "grow", min_u64(w->batch, ceil_div(w->rows, (uint64_t)b->size)));
    m.steps = w->growing_steps;
    uint64_t index = (uint64_t)b->rank;
    for (size_t step = 0; step < m.steps; step++) {
        size_t count = 0;
        for (; count < w->batch && index < w->rows; index += (uint64_t)b->size)
            w->ids[count++] = skew_id(index);
        fill_gradients(w, count);
        TRY(time_step(w, push_op(w, count), (int64_t)step, &m, err));
    }
    gkv_list *list;
    TRY(library(gkv_stat(b->kv, TABLE, false, &list), err));
    m.wrong = gkv_list_key(list, 0)->shape[0] != w->rows;
    gkv_list_free(list);
    return bench_record(b, &m, err);
}

/* A codec's error is relative to the largest value of a row. */
static uint64_t count_wrong(const workbench *w, size_t count, const float *expected)
{
    const bench *b = w->bench;
    float allowed = b->push_codec.id || b->pull_codec.id ? 0.02f : 1e-5f;
    uint64_t wrong = 0;
    for (size_t first = 0; first < count * w->dim; first += w->dim) {
        float largest = 0;
        for (size_t i = first; i < first + w->dim; i++)
            largest = fabsf(expected[i]) > largest ? fabsf(expected[i]) : largest;
        for (size_t i = first; i < first + w->dim; i++)
            wrong += !(fabsf(w->pulled[i] - expected[i]) <= allowed * (1 + largest));
    }
    return wrong;
}

static gkv_status pull(workbench *w, fault *err)
{
    const bench_settings *s = w->bench->settings;
    measurement m = begin(w, "pull", w->batch);
    for (int64_t step = -s->warmup; step < s->iters; step++) {
        draw_batch(w);
        TRY(time_step(w, pull_op(w, w->batch, GKV_ARRAY_VALUE, w->pulled), step, &m, err));
        for (size_t i = 0; i < w->batch * w->dim; i++)
            w->weights[i] = copysignf(1, -w->gradients[i]);
        m.wrong += count_wrong(w, w->batch, w->weights);
    }
    return bench_record(w->bench, &m, err);
}

/* All ranks push the same rows, each once, which must then be where Adagrad's formula says. */
static gkv_status check_push(workbench *w, uint64_t *wrong, fault *err)
{
    size_t count = min_u64(w->batch, w->rows);
    for (size_t i = 0; i < count; i++)
        w->ids[i] = skew_id(i);
    fill_gradients(w, count);
    TRY(execute(w, pull_op(w, count, GKV_ARRAY_VALUE, w->weights), err));
    TRY(execute(w, pull_op(w, count, GKV_ARRAY_STATE_0, w->sums), err));
    TRY(execute(w, push_op(w, count), err));
    TRY(execute(w, pull_op(w, count, GKV_ARRAY_VALUE, w->pulled), err));
    for (size_t i = 0; i < count * w->dim; i++) {
        float sum = w->gradients[i] * (float)w->bench->size;
        w->weights[i] -= sum / sqrtf(w->sums[i] + sum * sum);
    }
    *wrong = count_wrong(w, count, w->weights);
    return GKV_OK;
}

static gkv_status push(workbench *w, fault *err)
{
    const bench_settings *s = w->bench->settings;
    measurement m = begin(w, "push", w->batch);
    for (int64_t step = -s->warmup; step < s->iters; step++) {
        draw_batch(w);
        TRY(time_step(w, push_op(w, w->batch), step, &m, err));
    }
    TRY(check_push(w, &m.wrong, err));
    return bench_record(w->bench, &m, err);
}

static gkv_status measure_all(workbench *w, fault *err)
{
    bench *b = w->bench;
    char options[sizeof b->key_options + sizeof TABLE_OPTIONS + 16];
    snprintf(options, sizeof options, "%sdim=%zu " TABLE_OPTIONS, b->key_options, w->dim);
    TRY(library(gkv_init_table(b->kv, TABLE, options), err));
    TRY(grow(w, err));
    TRY(pull(w, err));
    TRY(push(w, err));
    return b->rank == 0 ? library(gkv_delete(b->kv, TABLE), err) : GKV_OK;
}

gkv_status bench_embedding(bench *b, fault *err)
{
    const bench_settings *s = b->settings;
    if (b->dtype != GKV_DTYPE_F32)
        return fault_set(err, GKV_E_INVALID, "a table's rows are f32, not --dtype %s", s->dtype);
    workbench w = {b, (size_t)s->dim, (size_t)s->batch, .rows = (uint64_t)s->rows};
    w.growing_steps = ceil_div(w.rows, w.batch * (size_t)b->size);
    w.state = random_mix((uint64_t)b->rank);
    size_t len = w.batch * w.dim;
    w.ids = calloc(w.batch, sizeof *w.ids);
    w.times_us = calloc(max_u64(w.growing_steps, (uint64_t)s->iters), sizeof *w.times_us);
    w.gradients = calloc(len, sizeof(float));
    w.weights = calloc(len, sizeof(float));
    w.sums = calloc(len, sizeof(float));
    w.pulled = calloc(len, sizeof(float));
    gkv_status status = w.ids && w.times_us && w.gradients && w.weights && w.sums && w.pulled
                            ? measure_all(&w, err)
                            : fault_no_memory(err);
    free(w.ids);
    free(w.times_us);
    free(w.gradients);
    free(w.weights);
    free(w.sums);
    free(w.pulled);
    return status;
}
