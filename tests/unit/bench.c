#include "client/cli/bench/data.h"
#include "client/cli/bench/models.h"
#include "client/cli/bench/param.h"
#include "client/cli/bench/report.h"
#include "client/cli/bench/skew.h"
#include "tests/support/support.h"

#include <string.h>

TestSuite(bench_parts, .timeout = 30);

/* As torchvision and the transformers library count their parameters. */
Test(bench_parts, models_have_their_published_sizes)
{
    static const struct {
        const char *name;
        size_t tensors;
        uint64_t parameters;
    } rows[] = {
        {"resnet50", 161, 25557032}, {"vgg16", 32, 138357544}, {"bert-base", 199, 109482240}};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        model m = model_named(rows[i].name);
        uint64_t parameters = 0;
        for (size_t t = 0; t < m.count; t++)
            parameters += m.lens[t];
        cr_assert(m.count == rows[i].tensors && parameters == rows[i].parameters, "%s",
                  rows[i].name);
    }
}

Test(bench_parts, percentiles_interpolate)
{
    const double sorted[] = {10, 20, 30, 50};
    cr_assert_float_eq(percentile(sorted, 4, 50), 25, 1e-9);
    cr_assert_float_eq(percentile(sorted, 4, 95), 47, 1e-9);
    cr_assert_float_eq(percentile(sorted, 1, 99), 10, 1e-9);
}

enum { LEN = 2 * CODEC_CHUNK_ELEMS + 77, RANKS = 5 };

static void transmit(const codec_params *codec, float *values)
{
    static uint8_t wire[LEN * 9];
    if (codec->id == CODEC_NONE)
        return;
    cr_assert(codec_encode(kernels_scalar(), codec, values, NULL, LEN, wire));
    cr_assert(codec_decode(kernels_scalar(), codec->id, wire, codec_encoded_bytes(codec, LEN),
                           values, LEN));
}

/* What a round gives when ranks arrive in reverse, and the first `lost` of them never. */
static gkv_tensor round_of(const dataset *d, uint64_t first, int lost)
{
    static float sum[LEN], part[LEN];
    memset(sum, 0, sizeof sum);
    for (int rank = d->ranks - 1; rank >= lost; rank--) {
        data_fill(d, rank, first, GKV_F32(part, LEN));
        transmit(&d->push_codec, part);
        for (int i = 0; i < LEN; i++)
            sum[i] += part[i];
    }
    transmit(&d->pull_codec, sum);
    return GKV_F32(sum, LEN);
}

Test(bench_parts, the_check_passes_a_right_sum_and_catches_wrong_ones_under_any_codecs)
{
    for (int pair = 0; pair < CODEC_COUNT * CODEC_COUNT; pair++) {
        dataset d = {
            0, RANKS, {pair / CODEC_COUNT, 0.5f, 0.01f}, {pair % CODEC_COUNT, 0.5f, 0.01f}};
        dataset stale = d;
        stale.seed = 1;
        const char *name =
            scratch_text("%s, %s", codec_name(d.push_codec.id), codec_name(d.pull_codec.id));
        cr_assert_eq(data_check_sum(&d, 0, round_of(&d, 0, 0)), 0, "%s", name);
        cr_assert_gt(data_check_sum(&d, 0, round_of(&d, CODEC_CHUNK_ELEMS, 0)), 0, "%s", name);
        cr_assert_gt(data_check_sum(&d, 0, round_of(&stale, 0, 0)), 0, "%s", name);
        if (d.pull_codec.id != CODEC_2BIT) /* which carries no magnitude */
            cr_assert_gt(data_check_sum(&d, 0, round_of(&d, 0, 1)), 0, "%s", name);

        gkv_tensor untouched = round_of(&d, 0, 0);
        data_poison(untouched);
        cr_assert_eq(data_check_sum(&d, 0, untouched), LEN, "%s", name);
        cr_assert_eq(data_check_finite(untouched), LEN);
    }
}

Test(bench_parts, the_check_covers_every_dtype)
{
    static double values[LEN];
    for (gkv_dtype dtype = GKV_DTYPE_NONE + 1; dtype < DTYPE_COUNT; dtype++) {
        dataset alone = {.ranks = 1}, pair = {.ranks = 2};
        gkv_tensor tensor = gkv_tensor_of(dtype, values, LEN);
        data_fill(&alone, 0, 0, tensor);
        cr_assert_eq(data_check_sum(&alone, 0, tensor) + data_check_copy(&pair, 0, 0, tensor), 0);
        cr_assert(data_check_sum(&pair, 0, tensor) > 0 && data_check_copy(&pair, 1, 0, tensor) > 0);
        data_poison(tensor);
        cr_assert_eq(data_check_sum(&alone, 0, tensor), LEN);
    }
}

Test(bench_parts, a_trace_pairs_waits_with_their_requests)
{
    param_trace trace;
    fault err;
    cr_assert_eq(param_trace_read(&trace, SOURCE_DIR "/tests/data/param-trace.json", 0, 2, &err),
                 GKV_OK, "%s", err.message);
    static const param_op expected[] = {
        {PARAM_BROADCAST, GKV_DTYPE_I64, 10, .root = 1},
        {PARAM_ALLREDUCE, GKV_DTYPE_F32, 100000, .overlaps = true},
        {PARAM_ALLREDUCE, GKV_DTYPE_F16, 1024, .overlaps = true},
        {PARAM_ALLGATHER, GKV_DTYPE_I32, 8},
        {PARAM_WAIT, .target = 2},
        {PARAM_WAIT, .target = 1},
        {PARAM_ALLREDUCE, GKV_DTYPE_F32, 1},
        {PARAM_GATHER, GKV_DTYPE_U8, 3},
        {PARAM_BARRIER},
    };
    cr_assert_eq(trace.count, COUNT_OF(expected));
    for (size_t i = 0; i < trace.count; i++) {
        const param_op *a = &trace.ops[i], *b = &expected[i];
        cr_assert(a->kind == b->kind && a->dtype == b->dtype && a->len == b->len &&
                      a->root == b->root && a->overlaps == b->overlaps && a->target == b->target,
                  "operation %zu", i);
    }
    cr_assert_eq(trace.unsupported, 1);
    param_trace_fini(&trace);
}

Test(bench_parts, a_bad_trace_is_refused_with_the_entry)
{
    static const char *const rows[][2] = {
        {"{}", "a PARAM trace is a JSON array"},
        {"[]", "no collective"},
        {"[3]", "entry 0: expected an object"},
        {"[{\"comms\": \"barrier\"}, {\"comms\": \"all_reduce\"}]",
         "entry 1: in_msg_size is missing"},
        {"[{\"comms\": \"all_reduce\", \"in_msg_size\": 1, \"dtype\": \"complex64\"}]",
         "complex64"},
        {"[{\"comms\": \"broadcast\", \"in_msg_size\": 1, \"root\": 2}]", "root is 2"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        param_trace trace;
        fault err;
        scratch_write("rank1.json", rows[i][0]);
        cr_assert_eq(param_trace_read(&trace, scratch_dir(), 1, 2, &err), GKV_E_DATA);
        CHECK_CONTAINS(err.message, rows[i][1]);
        param_trace_fini(&trace);
    }
}

static int by_id(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* The most frequent of n ids has the share of the area under x^-s, from 1 to n + 1, up to 2. */
Test(bench_parts, skewed_ids_follow_their_law_and_reach_every_row)
{
    enum { ROWS = 99, DRAWS = 200000 };
    static const double cases[][2] = {{0, 1.0 / 99}, {0.5, 0.04602}, {1, 0.15051}, {2, 0.50505}};
    static uint64_t ids[DRAWS];
    for (size_t c = 0; c < COUNT_OF(cases); c++) {
        skew_draw(ROWS, cases[c][0], &(uint64_t){c}, ids, DRAWS);
        size_t first = 0;
        for (size_t i = 0; i < DRAWS; i++)
            first += ids[i] == skew_id(0);
        cr_assert_float_eq((double)first / DRAWS, cases[c][1], cases[c][1] / 15);
        qsort(ids, DRAWS, sizeof *ids, by_id);
        for (uint64_t row = 0; row <= ROWS; row++)
            cr_assert_eq(!bsearch(&(uint64_t){skew_id(row)}, ids, DRAWS, sizeof *ids, by_id),
                         row == ROWS);
    }
}
