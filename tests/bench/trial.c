#include "tests/bench/trial.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

void die(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    fprintf(stderr, "%s: ", program_invocation_short_name);
    vfprintf(stderr, format, args);
    fputc('\n', stderr);
    va_end(args);
    exit(1);
}

void *must_alloc(size_t count, size_t size)
{
    void *data = calloc(max_u64(count, 1), size);
    if (!data)
        die("out of memory");
    return data;
}

size_t must_parse(const char *number)
{
    char *end = NULL;
    size_t value = number ? strtoull(number, &end, 10) : 0;
    if (end == number || *end)
        die("expected a number, not '%s'", number ? number : "");
    return value;
}

static int by_value(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, by_value);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

double precise_now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static trial trial_parse(const char *spelling)
{
    char *copy = strdup(spelling), *rest = copy;
    trial t = {.len_elems = must_alloc(strlen(spelling), sizeof(size_t))};
    t.warmup = (int)must_parse(strsep(&rest, ":"));
    t.steps = (int)must_parse(strsep(&rest, ":"));
    while (rest) {
        t.len_elems[t.count] = must_parse(strsep(&rest, ",")) / sizeof(float);
        t.total_elems += t.len_elems[t.count++];
    }
    free(copy);
    t.values = must_alloc(t.total_elems, sizeof(float));
    return t;
}

/* Varies with rank and index, so that a misplaced piece shows; sums of it are exact. */
static float pattern(size_t index, int factor)
{
    return (float)(index % 251 + 1) * (float)factor;
}

void trial_run(const char *spelling, int rank, int size, step_fn step, void *arg)
{
    trial_run_metered(spelling, rank, size, step, NULL, arg);
}

void trial_run_metered(const char *spelling, int rank, int size, step_fn step, meter_fn meter,
                       void *arg)
{
    trial t = trial_parse(spelling);
    double *times_us = must_alloc((size_t)t.steps, sizeof *times_us);
    for (size_t i = 0; i < t.total_elems && rank != TRIAL_SERVER; i++)
        t.values[i] = pattern(i, rank + 1);
    step(&t, arg);
    for (size_t i = 0; i < t.total_elems && rank != TRIAL_SERVER; i++)
        if (t.values[i] != pattern(i, size * (size + 1) / 2))
            die("rank %d has a wrong sum at element %zu", rank, i);

    for (int i = -t.warmup; i < t.steps; i++) {
        if (i == 0 && meter)
            meter(&t, false, arg);
        double start_us = precise_now_us();
        step(&t, arg);
        if (i >= 0)
            times_us[i] = precise_now_us() - start_us;
    }
    if (meter)
        meter(&t, true, arg);

    if (rank == 0)
        printf("{\"p50_us\": %.2f}\n", median(times_us, (size_t)t.steps));
    free(times_us);
    free(t.len_elems);
    free(t.values);
}
