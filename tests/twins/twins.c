#include "tests/twins/twins.h"

#include "base/util.h"
#include "codec/codec.h"
#include "math/optimizer.h"
#include "tests/twins/sample.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_ARRAYS 8
#define MARGIN_BYTES 128

static const size_t lengths[] = {0,  1,  2,  3,  4,   5,   7,   8,    9,    15,   16,  17,
                                 31, 33, 63, 65, 100, 255, 257, 1031, 4095, 4097, 8500};

/* One run of one case. Both sets run it from the same seed, and so get the same arrays. */
typedef struct trial {
    const kernels *k;
    uint64_t seed;
    sample_kind kind;
    size_t len;
    int variant;
    uint64_t verdicts; /* the results that are not arrays */
    size_t count;
    struct array {
        uint8_t *block;
        gkv_dtype dtype;
        size_t len;
    } arrays[MAX_ARRAYS];
} trial;

static size_t pick(trial *r, size_t choices)
{
    return sample_bits(&r->seed) % choices;
}

static void note(trial *r, bool verdict)
{
    r->verdicts = r->verdicts << 1 | verdict;
}

/* A misaligned array. The margins on both sides count as part of the result. */
static void *array_of(trial *r, sample_kind kind, gkv_dtype dtype, size_t len)
{
    const size_t size = dtype_size(dtype), total = len + 2 * (MARGIN_BYTES / size);
    uint8_t *block = malloc(total * size);
    if (!block || r->count == MAX_ARRAYS)
        abort();
    memset(block, 0x5a, total * size);
    uint8_t *data = block + pick(r, MARGIN_BYTES / size) * size;
    sample_fill(&r->seed, kind, dtype, data, len);
    r->arrays[r->count++] = (struct array){block, dtype, total};
    return data;
}

static void *array(trial *r, gkv_dtype dtype)
{
    return array_of(r, r->kind, dtype, r->len);
}

static uint64_t element_bits(const struct array *a, size_t index)
{
    uint64_t bits = 0;
    memcpy(&bits, a->block + index * dtype_size(a->dtype), dtype_size(a->dtype));
    return isnan(dtype_load(a->dtype, a->block, index)) ? UINT64_MAX : bits;
}

static void digest(twins *t, uint64_t value)
{
    uint64_t mixed = t->digest ^ value;
    t->digest = sample_bits(&mixed);
}

static bool same_results(twins *t, trial *want, trial *got)
{
    bool same = want->verdicts == got->verdicts;
    digest(t, got->verdicts);
    for (size_t a = 0; a < want->count; a++) {
        for (size_t i = 0; i < want->arrays[a].len; i++) {
            uint64_t bits = element_bits(&got->arrays[a], i);
            same &= bits == element_bits(&want->arrays[a], i);
            digest(t, bits);
        }
        free(want->arrays[a].block);
        free(got->arrays[a].block);
    }
    return same;
}

static bool compare(twins *t, const char *name, void (*run)(trial *), int variants)
{
    uint64_t seed = 1;
    for (int variant = 0; variant < variants; variant++) {
        for (sample_kind kind = 0; kind < SAMPLE_KINDS; kind++) {
            for (size_t i = 0; i < COUNT_OF(lengths); i++) {
                trial want = {kernels_scalar(), sample_bits(&seed), kind, lengths[i], variant};
                trial got = want;
                got.k = t->k;
                run(&want);
                run(&got);
                if (same_results(t, &want, &got))
                    continue;
                snprintf(t->failure, sizeof t->failure,
                         "%s: %s differs from scalar in variant %d, on %zu elements of kind %d",
                         name, t->k->name, variant, lengths[i], (int)kind);
                return false;
            }
        }
    }
    return true;
}

#define REDUCE_OPS (REDUCE_XOR + 1)

static void run_reduce(trial *r)
{
    static const double weights[] = {1, 1, 1, 0.1, -3, 0};
    const gkv_dtype dtype = (gkv_dtype)(1 + r->variant / REDUCE_OPS),
                    accumulator = dtypes[dtype].accumulator;
    reduce_input in[5];
    const size_t count = 1 + pick(r, COUNT_OF(in));
    for (size_t i = 0; i < count; i++) {
        in[i].dtype = pick(r, 3) ? dtype : accumulator;
        in[i].data = array(r, in[i].dtype);
        in[i].weight = weights[pick(r, COUNT_OF(weights))];
    }
    bool in_place = pick(r, 2) && in[0].dtype == accumulator;
    void *out = in_place ? (void *)in[0].data : array(r, accumulator);
    r->k->reduce((reduce_op)(r->variant % REDUCE_OPS), accumulator, out, in, count, r->len);
}

bool twins_reduce(twins *t)
{
    return compare(t, "reduce", run_reduce, REDUCE_OPS * (DTYPE_COUNT - 1));
}

static void run_divide_convert_within(trial *r)
{
    const gkv_dtype dtype = (gkv_dtype)(GKV_DTYPE_F32 + r->variant);
    const gkv_dtype wide = dtypes[dtype].accumulator;
    void *narrow_data = array(r, dtype), *wide_data = array(r, wide);
    note(r, r->k->within(dtype, narrow_data, 1.5, r->len));
    note(r, r->k->within(dtype, narrow_data, INFINITY, r->len));
    r->k->convert(wide, array(r, wide), dtype, narrow_data, r->len);
    r->k->convert(dtype, narrow_data, wide, wide_data, r->len);
    r->k->divide(wide, wide_data, 7, r->len);
}

bool twins_divide_convert_within(twins *t)
{
    return compare(t, "divide, convert or within", run_divide_convert_within, 4);
}

static void run_optimizer(trial *r)
{
    const optimizer_id id = (optimizer_id)(1 + r->variant);
    double hyper[HYPER_COUNT];
    for (int i = 0; i < HYPER_COUNT; i++) {
        hyper[i] = optimizers[id].defaults[i];
        if ((optimizers[id].hypers >> i & 1) && pick(r, 2))
            hyper[i] = i >= HYPER_NESTEROV ? 1 : (double)pick(r, 10) / 10;
    }
    optimizer_step step = {.id = id, .hyper = hyper, .len = r->len};
    step.dtype = pick(r, 5) ? GKV_DTYPE_F32 : GKV_DTYPE_F64;
    step.limit = pick(r, 3) ? dtypes[step.dtype].max_finite : 1.7;
    step.weights = array(r, step.dtype);
    for (int i = 0; i < OPTIMIZER_MAX_STATES; i++) {
        if (optimizer_states(id, hyper) >> i & 1) {
            step.states[i] = array(r, step.dtype);
            if (r->kind != SAMPLE_HOSTILE)
                memset(step.states[i], 0, r->len * dtype_size(step.dtype));
        }
    }
    for (step.step = 1; step.step <= 3; step.step++) {
        step.new_states = step.step == 1;
        step.gradient = array(r, step.dtype);
        note(r, optimizer_apply(r->k, &step));
    }
}

bool twins_optimizers(twins *t)
{
    return compare(t, "optimizer", run_optimizer, OPTIMIZER_COUNT - 1);
}

static void run_codec(trial *r)
{
    static const float ratios[] = {1e-6f, 0.01f, 0.3f, 1};
    const codec_params params = {(codec_id)r->variant, 0.5f, ratios[pick(r, COUNT_OF(ratios))]};
    const size_t bytes = codec_encoded_bytes(&params, r->len);
    float *in = array(r, GKV_DTYPE_F32), *residual = pick(r, 4) ? array(r, GKV_DTYPE_F32) : NULL;
    if (pick(r, 4)) /* most cases get past the check of the range */
        for (size_t i = 0; i < r->len; i++)
            if (!(fabsf(in[i]) <= codec_limit(params.id)))
                in[i] = (float)(i % 2 ? codec_limit(params.id) : -codec_limit(params.id));

    uint8_t *encoded = array_of(r, r->kind, GKV_DTYPE_U8, bytes);
    note(r, codec_encode(r->k, &params, in, residual, r->len, encoded));
    note(r, codec_decode(r->k, params.id, encoded, bytes, array(r, GKV_DTYPE_F32), r->len));
    if (bytes > 0)
        encoded[pick(r, bytes)] ^= 0x80;
    note(r, codec_decode(r->k, params.id, encoded, bytes, array(r, GKV_DTYPE_F32), r->len));
}

bool twins_codecs(twins *t)
{
    return compare(t, "codec", run_codec, CODEC_COUNT);
}
