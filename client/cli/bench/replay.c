/* The workload that replays a PARAM trace: once to check every result, then for time. */
#include "client/cli/bench/bench.h"
#include "client/cli/bench/param.h"
#include "client/cli/command.h"

#include <stdio.h>
#include <stdlib.h>

enum { TOTAL = PARAM_WAIT, ROWS }; /* the report has a row for each kind before PARAM_WAIT */

/* Room for a result. Operations that do not overlap share one. */
typedef struct slot {
    void *data;
    uint64_t capacity_bytes;
    size_t owner; /* the operation in flight, while there is a request */
    gkv_request *request;
} slot;

typedef struct replay {
    bench *bench;
    param_trace trace;
    gkv_tensor inputs[DTYPE_COUNT]; /* every operation sends a prefix of one of these */
    slot slots[PARAM_MAX_IN_FLIGHT];
    measurement rows[ROWS];
    bool checking;
} replay;

static uint64_t bytes_of(const param_op *op)
{
    return op->len * dtype_size(op->dtype);
}

static void check(replay *r, const param_op *op, const slot *s)
{
    if (!r->checking)
        return;
    dataset data = bench_dataset(r->bench, op->dtype, 0);
    gkv_tensor result = gkv_tensor_of(op->dtype, s->data, op->len);
    if (op->kind == PARAM_ALLREDUCE)
        r->rows[op->kind].wrong += data_check_sum(&data, 0, result);
    else if (op->root != r->bench->rank)
        r->rows[op->kind].wrong += data_check_copy(&data, op->root, 0, result);
}

static gkv_status take_slot(replay *r, const param_op *op, slot **out, fault *err)
{
    slot *s = r->slots;
    while (s->request)
        if (++s == r->slots + PARAM_MAX_IN_FLIGHT)
            return fault_set(err, GKV_E_DATA, "the trace has over %d operations in flight at once",
                             PARAM_MAX_IN_FLIGHT);
    if (s->capacity_bytes <= bytes_of(op)) { /* only in the first pass, which is not timed */
        free(s->data);
        s->capacity_bytes = bytes_of(op) + 1;
        if (!(s->data = malloc(s->capacity_bytes)))
            return fault_no_memory(err);
    }
    *out = s;
    return GKV_OK;
}

static gkv_status reduce_or_broadcast(replay *r, const param_op *op, const char *name, fault *err)
{
    slot *s;
    TRY(take_slot(r, op, &s, err));
    gkv_op call = {.kind = op->kind == PARAM_ALLREDUCE ? GKV_ALLREDUCE : GKV_BROADCAST,
                   .key = name,
                   .in = gkv_tensor_of(op->dtype, r->inputs[op->dtype].data, op->len),
                   .out = gkv_tensor_of(op->dtype, s->data, op->len),
                   .root = op->root};
    if (op->kind == PARAM_ALLREDUCE && op->dtype == GKV_DTYPE_F32)
        call.options = r->bench->key_options;
    if (r->checking)
        data_poison(call.out);
    s->owner = (size_t)(op - r->trace.ops);
    if (op->overlaps)
        return library(gkv_submit(r->bench->kv, &call, 1, &s->request), err);
    TRY(library(gkv_execute(r->bench->kv, &call, 1, NULL), err));
    check(r, op, s);
    return GKV_OK;
}

static gkv_status await(replay *r, size_t target, fault *err)
{
    slot *s = r->slots;
    while (!s->request || s->owner != target)
        s++;
    TRY(library(gkv_wait(s->request, GKV_FOREVER), err));
    gkv_request_free(s->request);
    s->request = NULL;
    check(r, &r->trace.ops[target], s);
    return GKV_OK;
}

static gkv_status gather(replay *r, const param_op *op, const char *name, fault *err)
{
    gkv *kv = r->bench->kv;
    gkv_tensor mine = gkv_tensor_of(op->dtype, r->inputs[op->dtype].data, op->len);
    gkv_list *parts;
    TRY(library(op->kind == PARAM_GATHER ? gkv_gather(kv, name, mine, op->root, &parts)
                                         : gkv_allgather(kv, name, mine, &parts),
                err));
    dataset data = bench_dataset(r->bench, op->dtype, 0);
    for (int rank = 0; r->checking && parts && rank < r->bench->size; rank++)
        r->rows[op->kind].wrong +=
            data_check_copy(&data, rank, 0, *gkv_list_tensor(parts, (size_t)rank));
    gkv_list_free(parts);
    return GKV_OK;
}

static gkv_status perform(replay *r, const param_op *op, const char *name, fault *err)
{
    switch (op->kind) {
    case PARAM_ALLREDUCE:
    case PARAM_BROADCAST:
        return reduce_or_broadcast(r, op, name, err);
    case PARAM_ALLGATHER:
    case PARAM_GATHER:
        return gather(r, op, name, err);
    case PARAM_WAIT:
        return await(r, op->target, err);
    default:
        return library(gkv_barrier(r->bench->kv), err);
    }
}

/* A kind is charged the time for which its calls, and the waits for them, blocked. A negative
 * `step` is not timed. */
static gkv_status play(replay *r, int64_t step, fault *err)
{
    size_t ordinal = 0; /* ranks agree on the order of collectives, but not of waits */
    for (const param_op *op = r->trace.ops; op < r->trace.ops + r->trace.count; op++) {
        char name[48];
        ordinal += op->kind != PARAM_WAIT;
        snprintf(name, sizeof name, "bench/trace/%zu", ordinal);
        double start_us = bench_now_us();
        TRY(perform(r, op, name, err));
        double spent_us = bench_now_us() - start_us;
        if (step >= 0) {
            param_kind kind = op->kind == PARAM_WAIT ? r->trace.ops[op->target].kind : op->kind;
            r->rows[kind].times_us[step] += spent_us;
            r->rows[TOTAL].times_us[step] += spent_us;
        }
    }
    return GKV_OK;
}

static void describe_rows(replay *r)
{
    int ranks = r->bench->size;
    double gathered = (ranks - 1.0) / ranks, bus_bytes = 0;
    const double bus_factors[ROWS] = {allreduce_bus_factor(ranks), 1, gathered, gathered};
    for (const param_op *op = r->trace.ops; op < r->trace.ops + r->trace.count; op++) {
        if (op->kind == PARAM_WAIT)
            continue;
        bool gathers = op->kind == PARAM_GATHER || op->kind == PARAM_ALLGATHER;
        uint64_t bytes = bytes_of(op) * (uint64_t)(gathers ? ranks : 1);
        measurement *row = &r->rows[op->kind];
        row->name = param_kind_name(op->kind);
        row->bus_factor = bus_factors[op->kind];
        row->tensors++;
        row->bytes += bytes;
        r->rows[TOTAL].tensors++;
        r->rows[TOTAL].bytes += bytes;
        bus_bytes += (double)bytes * row->bus_factor;
    }
    r->rows[TOTAL].name = "trace";
    r->rows[TOTAL].bus_factor = bus_bytes / (double)max_u64(r->rows[TOTAL].bytes, 1);
}

static gkv_status allocate(replay *r, fault *err)
{
    for (const param_op *op = r->trace.ops; op < r->trace.ops + r->trace.count; op++)
        r->inputs[op->dtype].len = max_u64(r->inputs[op->dtype].len, op->len);
    for (gkv_dtype dtype = GKV_DTYPE_NONE + 1; dtype < DTYPE_COUNT; dtype++) {
        gkv_tensor *input = &r->inputs[dtype];
        *input = gkv_tensor_of(dtype, calloc(input->len + 1, dtype_size(dtype)), input->len);
        if (!input->data)
            return fault_no_memory(err);
        dataset data = bench_dataset(r->bench, dtype, 0);
        data_fill(&data, r->bench->rank, 0, *input);
    }
    for (int i = 0; i < ROWS; i++)
        if (!(r->rows[i].times_us = calloc((size_t)r->bench->settings->iters, sizeof(double))))
            return fault_no_memory(err);
    return GKV_OK;
}

static gkv_status run(replay *r, fault *err)
{
    bench *b = r->bench;
    TRY(param_trace_read(&r->trace, b->settings->trace, b->rank, b->size, err));
    if (r->trace.unsupported > 0 && b->rank == 0)
        fprintf(stderr, "gradkv bench: leaving out %zu operations that gradkv lacks, such as %s\n",
                r->trace.unsupported, r->trace.first_unsupported);
    describe_rows(r);
    TRY(allocate(r, err));

    r->checking = true;
    TRY(play(r, -1, err));
    r->checking = false;
    for (int64_t i = 0; i < b->settings->warmup; i++)
        TRY(play(r, -1, err));
    TRY(library(gkv_barrier(b->kv), err));
    bench_meter_start(b, &r->rows[TOTAL]);
    for (int64_t i = 0; i < b->settings->iters; i++)
        TRY(play(r, i, err));
    bench_meter_stop(b, &r->rows[TOTAL]);

    for (int i = 0; i < ROWS; i++)
        if (r->rows[i].tensors > 0)
            TRY(bench_record(b, &r->rows[i], err));
    return GKV_OK;
}

gkv_status bench_replay(bench *b, fault *err)
{
    replay *r = calloc(1, sizeof *r);
    if (!r)
        return fault_no_memory(err);
    r->bench = b;
    gkv_status status = run(r, err);
    if (status != GKV_OK)
        gkv_abort(b->kv, err->message); /* which gives the buffers back */

    for (size_t i = 0; i < PARAM_MAX_IN_FLIGHT; i++) {
        gkv_request_free(r->slots[i].request);
        free(r->slots[i].data);
    }
    for (int i = 0; i < DTYPE_COUNT; i++)
        free(r->inputs[i].data);
    for (int i = 0; i < ROWS; i++)
        free(r->rows[i].times_us);
    param_trace_fini(&r->trace);
    free(r);
    return status;
}
