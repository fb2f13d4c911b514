/* What the workloads of `gradkv bench` share. */
#pragma once

#include "client/cli/bench/data.h"
#include "client/cli/bench/report.h"

typedef enum bench_step { STEP_AUTO, STEP_PUSHPULL, STEP_ALLREDUCE } bench_step;

typedef struct bench_settings {
    uint64_t min_bytes, max_bytes;
    int64_t factor, iters, warmup, keys;
    int64_t rows, dim, batch;
    double skew;
    int workload, step, codec, mode;
    char *dtype, *trace;
    bool in_place;
} bench_settings;

typedef struct bench {
    const bench_settings *settings;
    const char *workload;
    gkv *kv; /* NULL for the kernels */
    int rank, size;
    bool pushpull; /* else the stateless allreduce */
    gkv_dtype dtype;
    codec_params push_codec, pull_codec;
    char key_options[256]; /* codecs and zstd, as the user chose them */
    unsigned exchanges;    /* how many were made, which keeps their keys apart */
    report report;
} bench;

gkv_status bench_sweep(bench *b, fault *err);
gkv_status bench_model(bench *b, fault *err);
gkv_status bench_keys(bench *b, fault *err);
gkv_status bench_priority(bench *b, fault *err);
gkv_status bench_embedding(bench *b, fault *err);
gkv_status bench_kernels(bench *b, fault *err);
gkv_status bench_replay(bench *b, fault *err);

/* The size after `bytes` in a sweep, or 0 at its end. */
uint64_t bench_next_size(const bench *b, uint64_t bytes);

dataset bench_dataset(const bench *b, gkv_dtype dtype, uint64_t seed);

/* One rank's account of one row of the report. */
typedef struct measurement {
    const char *name;
    uint64_t tensors, bytes;
    double bus_factor;
    double *times_us; /* one per timed step */
    uint64_t sent_bytes, received_bytes;
    uint64_t wrong;
    size_t steps; /* if not as many as the settings say */
    uint64_t ids; /* of a table's rows, in one step */
} measurement;

/* Collective. Combines the ranks' measurements, and adds the row. */
gkv_status bench_record(bench *b, const measurement *m, fault *err);

/* Adds to `m` what this rank moves between the two calls. */
void bench_meter_start(const bench *b, measurement *m);
void bench_meter_stop(const bench *b, measurement *m);

/* Finer than base/clock.h, as a step may take only a few microseconds. */
double bench_now_us(void);

static inline double allreduce_bus_factor(int ranks)
{
    return 2.0 * (ranks - 1) / ranks;
}
