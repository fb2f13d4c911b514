/* The workload of the kernels alone: sums and codecs on one core, with no network. */
#include "base/text.h"
#include "client/cli/bench/bench.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_CONTENDERS 8
#define SAMPLE_BYTES (4 * MIB) /* a smaller size is repeated, to outlast the clock's grain */

typedef void saxpy_fn(int len, float alpha, const float *x, int x_step, float *y, int y_step);

typedef struct workbench {
    bench *bench;
    saxpy_fn *saxpy; /* NULL without OpenBLAS */
    codec_params codec;
    size_t len;
    float *in, *out; /* `out` is also the sum's other input, and the encoder's residual */
    uint8_t *encoded;
    void *expected;
    double *times_us;
} workbench;

/* `k` is NULL for OpenBLAS. */
typedef void kernel_fn(const workbench *w, const kernels *k);

static void sum(const workbench *w, const kernels *k)
{
    reduce_input inputs[] = {{w->out, GKV_DTYPE_F32, 1}, {w->in, GKV_DTYPE_F32, 1}};
    if (k)
        k->reduce(REDUCE_SUM, GKV_DTYPE_F32, w->out, inputs, 2, w->len);
    else
        w->saxpy((int)w->len, 1, w->in, 1, w->out, 1);
}

static void encode(const workbench *w, const kernels *k)
{
    codec_encode(k, &w->codec, w->in, w->out, w->len, w->encoded);
}

static void decode(const workbench *w, const kernels *k)
{
    codec_decode(k, w->codec.id, w->encoded, codec_encoded_bytes(&w->codec, w->len), w->out,
                 w->len);
}

/* Runs from a fixed start, and counts the bytes of output that differ from the scalar kernel's. */
static uint64_t check(const workbench *w, kernel_fn *run, const kernels *k)
{
    const uint8_t *output = run == encode ? w->encoded : (const uint8_t *)w->out;
    size_t bytes = run == encode ? codec_encoded_bytes(&w->codec, w->len) : w->len * sizeof(float);
    if (run == encode)
        memset(w->encoded, 0, bytes);
    data_fill(&(dataset){.seed = 1}, 0, 0, GKV_F32(w->out, w->len));
    run(w, k);
    if (k == kernels_scalar())
        memcpy(w->expected, output, bytes);
    uint64_t wrong = 0;
    for (size_t i = 0; i < bytes; i++)
        wrong += output[i] != ((const uint8_t *)w->expected)[i];
    return wrong;
}

/* The contenders take turns, so that a change in the machine's load hits them all alike. */
static gkv_status compare(const workbench *w, const char *what, kernel_fn *run, fault *err)
{
    const kernels *sets[MAX_CONTENDERS] = {0};
    size_t count = 0, steps = (size_t)w->bench->settings->iters;
    while (count < MAX_CONTENDERS - 1 && (sets[count] = kernels_available(count)))
        count++;
    count += run == sum && w->saxpy && w->len <= INT_MAX;

    uint64_t bytes = w->len * sizeof(float), repeats = ceil_div(SAMPLE_BYTES, bytes);
    for (int64_t step = -w->bench->settings->warmup; step < (int64_t)steps; step++) {
        for (size_t i = 0; i < count; i++) {
            double start_us = bench_now_us();
            for (uint64_t r = 0; r < repeats; r++)
                run(w, sets[i]);
            if (step >= 0)
                w->times_us[i * steps + (size_t)step] =
                    (bench_now_us() - start_us) / (double)repeats;
        }
    }

    for (size_t i = 0; i < count; i++) {
        char name[64];
        report_row row = {name, 1, bytes, w->times_us + i * steps, steps, .bus_factor = 1};
        row.kernel = what;
        row.backend = sets[i] ? sets[i]->name : "blas";
        snprintf(name, sizeof name, "%s %s", row.kernel, row.backend);
        row.sent_bytes = run == sum ? 0 : (double)codec_encoded_bytes(&w->codec, w->len);
        row.wrong = check(w, run, sets[i]);
        TRY(report_add(&w->bench->report, &row, err));
    }
    return GKV_OK;
}

static gkv_status compare_all(workbench *w, fault *err)
{
    data_fill(&(dataset){0}, 0, 0, GKV_F32(w->in, w->len));
    TRY(compare(w, "sum", sum, err));
    codec_id only = w->bench->push_codec.id;
    for (codec_id id = CODEC_NONE + 1; id < CODEC_COUNT; id++) {
        if (only != CODEC_NONE && id != only)
            continue;
        char what[32];
        w->codec.id = id;
        snprintf(what, sizeof what, "%s encode", codec_name(id));
        TRY(compare(w, what, encode, err));
        snprintf(what, sizeof what, "%s decode", codec_name(id));
        TRY(compare(w, what, decode, err));
    }
    return GKV_OK;
}

static gkv_status measure_size(bench *b, saxpy_fn *saxpy, size_t len, fault *err)
{
    workbench w = {.bench = b, .saxpy = saxpy, .codec = b->push_codec, .len = len};
    size_t most_bytes = len * sizeof(float);
    for (w.codec.id = CODEC_NONE + 1; w.codec.id < CODEC_COUNT; w.codec.id++)
        most_bytes = max_u64(most_bytes, codec_encoded_bytes(&w.codec, len));
    w.in = calloc(len, sizeof(float));
    w.out = calloc(len, sizeof(float));
    w.encoded = malloc(most_bytes);
    w.expected = malloc(most_bytes);
    w.times_us = calloc((size_t)b->settings->iters * MAX_CONTENDERS, sizeof(double));
    gkv_status status = w.in && w.out && w.encoded && w.expected && w.times_us
                            ? compare_all(&w, err)
                            : fault_no_memory(err);
    free(w.in);
    free(w.out);
    free(w.encoded);
    free(w.expected);
    free(w.times_us);
    return status;
}

/* Loaded by hand, so that the rest of the CLI runs without it. */
static saxpy_fn *load_saxpy(void)
{
    setenv("OPENBLAS_NUM_THREADS", "1", 1);
    void *blas = dlopen("libopenblas.so.0", RTLD_NOW);
    saxpy_fn *saxpy = blas ? (saxpy_fn *)dlsym(blas, "cblas_saxpy") : NULL;
    if (!saxpy)
        fprintf(stderr, "gradkv bench: leaving out BLAS: %s\n", dlerror());
    return saxpy;
}

gkv_status bench_kernels(bench *b, fault *err)
{
    saxpy_fn *saxpy = load_saxpy();
    for (uint64_t bytes = b->settings->min_bytes; bytes; bytes = bench_next_size(b, bytes))
        TRY(measure_size(b, saxpy, ceil_div(bytes, sizeof(float)), err));
    return GKV_OK;
}
