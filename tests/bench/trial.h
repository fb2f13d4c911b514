/* What the benchmark's C workers share: their arguments, their data, the timing and the report.
 *
 * A trial is spelt WARMUP:STEPS:BYTES[,BYTES...]: so many steps over f32 tensors of those sizes,
 * after each of which every rank holds the sum. peer.py does the same in Python. */
#pragma once

#include "base/util.h"

#include <stdbool.h>

typedef struct trial {
    int warmup, steps;
    size_t count;
    size_t *len_elems; /* of each tensor */
    size_t total_elems;
    float *values; /* the tensors, end to end, which a step sums in place */
} trial;

typedef void (*step_fn)(const trial *t, void *arg);

#define TRIAL_SERVER (-1) /* as a rank: takes the steps, with no data of its own */

/* Checks a first step, times the trial, and on rank 0 prints the figures as a line of JSON. */
void trial_run(const char *spelling, int rank, int size, step_fn step, void *arg);

/* The same, and calls `meter` before the first timed step and after the last. */
typedef void (*meter_fn)(const trial *t, bool finished, void *arg);
void trial_run_metered(const char *spelling, int rank, int size, step_fn step, meter_fn meter,
                       void *arg);

_Noreturn void die(const char *format, ...) PRINTF_LIKE(1, 2);
void *must_alloc(size_t count, size_t size); /* zeroed */
size_t must_parse(const char *number);
double median(double *values, size_t count); /* sorts them */
double precise_now_us(void);
