/* The workloads whose step is one batch that sums a list of tensors over all ranks. */
#include "base/text.h"
#include "client/cli/bench/bench.h"
#include "client/cli/bench/models.h"
#include "client/cli/command.h"

#include <stdio.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

typedef struct exchange {
    bench *bench;
    gkv_op *ops;
    short_text *keys;
    gkv_tensor in, out; /* all the tensors, end to end */
    dataset data;
    measurement result;
} exchange;

static void exchange_fini(exchange *x)
{
    free(x->ops);
    free(x->keys);
    if (x->out.data != x->in.data)
        free(x->out.data);
    free(x->in.data);
    free(x->result.times_us);
}

static gkv_status step(const exchange *x, fault *err)
{
    return library(gkv_execute(x->bench->kv, x->ops, x->result.tensors, NULL), err);
}

/* Runs the batch once as another kind of operation. */
static gkv_status execute_as(const exchange *x, gkv_op_kind kind, fault *err)
{
    gkv_op *ops = calloc(x->result.tensors, sizeof *ops);
    if (!ops)
        return fault_no_memory(err);
    for (size_t i = 0; i < x->result.tensors; i++) {
        ops[i] = (gkv_op){.kind = kind, .key = x->ops[i].key};
        if (kind == GKV_INIT) {
            ops[i].in = x->ops[i].in;
            ops[i].options = x->bench->key_options;
        }
    }
    gkv_status status = library(gkv_execute(x->bench->kv, ops, x->result.tensors, NULL), err);
    free(ops);
    return status;
}

static gkv_status lay_out(exchange *x, const uint64_t *lens, size_t count, fault *err)
{
    bench *b = x->bench;
    size_t width = dtype_size(b->dtype);
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += lens[i];
    x->result.tensors = count;
    x->result.bytes = total * width;
    x->result.bus_factor = allreduce_bus_factor(b->size);
    x->result.times_us = calloc((size_t)b->settings->iters, sizeof(double));
    x->ops = calloc(count, sizeof *x->ops);
    x->keys = calloc(count, sizeof *x->keys);
    x->in = gkv_tensor_of(b->dtype, calloc(total, width), total);
    x->out = b->settings->in_place ? x->in : gkv_tensor_of(b->dtype, calloc(total, width), total);
    if (!x->result.times_us || !x->ops || !x->keys || !x->in.data || !x->out.data)
        return fault_set(err, GKV_E_MEMORY, "out of memory for two buffers of %s",
                         text_size(x->result.bytes).text);

    b->exchanges++;
    for (size_t i = 0, at = 0; i < count; at += lens[i++] * width) {
        snprintf(x->keys[i].text, sizeof x->keys[i].text, "bench/%u/%u", b->exchanges, (unsigned)i);
        x->ops[i] = (gkv_op){.kind = b->pushpull ? GKV_PUSHPULL : GKV_ALLREDUCE,
                             .key = x->keys[i].text,
                             .in = gkv_tensor_of(b->dtype, (char *)x->in.data + at, lens[i]),
                             .out = gkv_tensor_of(b->dtype, (char *)x->out.data + at, lens[i]),
                             .options = b->pushpull || !*b->key_options ? NULL : b->key_options};
    }
    return GKV_OK;
}

static void refill(exchange *x, uint64_t seed)
{
    x->data = bench_dataset(x->bench, x->in.dtype, seed);
    data_poison(x->out);
    data_fill(&x->data, x->bench->rank, 0, x->in);
}

static void check_sums(exchange *x)
{
    for (uint64_t i = 0, first = 0; i < x->result.tensors; first += x->ops[i++].out.len)
        x->result.wrong += data_check_sum(&x->data, first, x->ops[i].out);
}

/* Declares the keys, checks one step, and warms up on other values. */
static gkv_status exchange_begin(exchange *x, const uint64_t *lens, size_t count, fault *err)
{
    TRY(lay_out(x, lens, count, err));
    if (x->bench->pushpull)
        TRY(execute_as(x, GKV_INIT, err));
    refill(x, 0);
    TRY(step(x, err));
    check_sums(x);

    refill(x, 1);
    for (int64_t i = 0; i < x->bench->settings->warmup; i++)
        TRY(step(x, err));
    if (!x->bench->settings->in_place)
        data_poison(x->out);
    return GKV_OK;
}

/* Checks the last timed step, reports, and removes the keys. */
static gkv_status exchange_end(exchange *x, fault *err)
{
    bench *b = x->bench;
    TRY(library(gkv_barrier(b->kv), err)); /* checking must not slow a rank that is still timed */
    if (b->settings->in_place) { /* the sums of sums have overflowed, so check one more step */
        refill(x, 2);
        TRY(step(x, err));
    }
    if (data_is_lossy(&x->data)) /* by now, the residuals depend on the order of every sum */
        x->result.wrong += data_check_finite(x->out);
    else
        check_sums(x);

    uint64_t hash = XXH3_64bits(x->out.data, x->result.bytes), rank_0s = hash;
    TRY(library(gkv_broadcast(b->kv, "bench/hash", GKV_I64(&rank_0s, 1), 0), err));
    x->result.wrong += hash != rank_0s;

    TRY(bench_record(b, &x->result, err));
    return b->pushpull && b->rank == 0 ? execute_as(x, GKV_DELETE, err) : GKV_OK;
}

/* Steps follow each other with nothing in between. */
static gkv_status time_steps(exchange *x, fault *err)
{
    TRY(library(gkv_barrier(x->bench->kv), err));
    bench_meter_start(x->bench, &x->result);
    for (int64_t i = 0; i < x->bench->settings->iters; i++) {
        double start_us = bench_now_us();
        TRY(step(x, err));
        x->result.times_us[i] = bench_now_us() - start_us;
    }
    bench_meter_stop(x->bench, &x->result);
    return GKV_OK;
}

static gkv_status measure(bench *b, const char *name, const uint64_t *lens, size_t count,
                          fault *err)
{
    exchange x = {.bench = b, .result.name = name};
    gkv_status status = exchange_begin(&x, lens, count, err);
    if (status == GKV_OK)
        status = time_steps(&x, err);
    if (status == GKV_OK)
        status = exchange_end(&x, err);
    exchange_fini(&x);
    return status;
}

static uint64_t len_of(const bench *b, uint64_t bytes)
{
    return ceil_div(bytes, dtype_size(b->dtype));
}

gkv_status bench_sweep(bench *b, fault *err)
{
    for (uint64_t bytes = b->settings->min_bytes; bytes; bytes = bench_next_size(b, bytes)) {
        uint64_t len = len_of(b, bytes);
        TRY(measure(b, b->pushpull ? "pushpull" : "allreduce", &len, 1, err));
    }
    return GKV_OK;
}

gkv_status bench_model(bench *b, fault *err)
{
    model m = model_named(b->workload);
    return measure(b, b->workload, m.lens, m.count, err);
}

gkv_status bench_keys(bench *b, fault *err)
{
    size_t count = (size_t)b->settings->keys;
    uint64_t *lens = calloc(count, sizeof *lens);
    if (!lens)
        return fault_no_memory(err);
    for (size_t i = 0; i < count; i++)
        lens[i] = len_of(b, b->settings->min_bytes);
    char name[32];
    snprintf(name, sizeof name, "%zu keys", count);
    gkv_status status = measure(b, name, lens, count, err);
    free(lens);
    return status;
}

/* Starts the large step, lets it fill the queues for `delay_us`, and times the small one. */
static gkv_status overtake(exchange *large, exchange *small, int64_t index, double delay_us,
                           fault *err)
{
    gkv *kv = large->bench->kv;
    gkv_request *request;
    TRY(library(gkv_barrier(kv), err));
    bench_meter_start(large->bench, &large->result);
    double start_us = bench_now_us();
    TRY(library(gkv_submit(kv, large->ops, 1, &request), err));
    (void)gkv_wait(request, delay_us / 1e6); /* a failure shows in the wait below */

    double small_start_us = bench_now_us();
    gkv_status status = step(small, err);
    small->result.times_us[index] = bench_now_us() - small_start_us;
    if (status != GKV_OK)
        gkv_abort(kv, err->message);

    gkv_status waited = gkv_wait(request, GKV_FOREVER);
    large->result.times_us[index] = bench_now_us() - start_us;
    bench_meter_stop(large->bench, &large->result);
    if (status == GKV_OK)
        status = library(waited, err);
    gkv_request_free(request);
    return status;
}

static gkv_status race(exchange *large, exchange *small, fault *err)
{
    bench *b = large->bench;
    uint64_t large_len = len_of(b, b->settings->max_bytes);
    uint64_t small_len = len_of(b, b->settings->min_bytes);
    TRY(measure(b, "small alone", &small_len, 1, err));
    TRY(exchange_begin(large, &large_len, 1, err));
    TRY(exchange_begin(small, &small_len, 1, err));
    small->ops[0].priority = 1;

    TRY(library(gkv_barrier(b->kv), err));
    double start_us = bench_now_us();
    TRY(step(large, err));
    double delay_us = (bench_now_us() - start_us) / 4;
    TRY(library(gkv_broadcast(b->kv, "bench/delay", GKV_F64(&delay_us, 1), 0), err));

    for (int64_t i = 0; i < b->settings->iters; i++)
        TRY(overtake(large, small, i, delay_us, err));
    TRY(exchange_end(large, err));
    return exchange_end(small, err);
}

gkv_status bench_priority(bench *b, fault *err)
{
    exchange large = {.bench = b, .result.name = "large"};
    exchange small = {.bench = b, .result.name = "small behind large"};
    gkv_status status = race(&large, &small, err);
    exchange_fini(&large);
    exchange_fini(&small);
    return status;
}
