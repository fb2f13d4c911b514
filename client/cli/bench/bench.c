/* `gradkv bench`: its flags, and the choice of a workload. */
#include "client/cli/bench/bench.h"

#include "base/text.h"
#include "client/cli/arguments/options.h"
#include "client/cli/bench/skew.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

typedef struct workload {
    const char *name;
    gkv_status (*run)(bench *b, fault *err);
    const char *defaults; /* of flags, where they differ from the sweep's */
} workload;

static const workload workloads[] = {
    {"sweep", bench_sweep, ""},
    {"resnet50", bench_model, "iters=10 warmup=2"},
    {"vgg16", bench_model, "iters=10 warmup=2"},
    {"bert-base", bench_model, "iters=10 warmup=2"},
    {"keys", bench_keys, "min_bytes=256 iters=10 warmup=2"},
    {"priority", bench_priority, "min_bytes=4K iters=5 warmup=1"},
    {"embedding", bench_embedding, "iters=200 warmup=20"},
    {"kernels", bench_kernels, "min_bytes=128K max_bytes=32M factor=256 iters=5 warmup=1"},
    {"param", bench_replay, "iters=10 warmup=2"},
};

static const char *workload_name(int index)
{
    return (size_t)index < COUNT_OF(workloads) ? workloads[index].name : NULL;
}

static const char *step_name(int index)
{
    static const char *const names[] = {"auto", "pushpull", "allreduce"};
    return NAME_AT(names, index);
}

#define AT(member) offsetof(bench_settings, member)

// clang-format off
static const flag flags[] = {
    {'b', "MIN", {"min_bytes", OPTION_SIZE, AT(min_bytes), "4", "the smallest size", 1, 0x1p40}},
    {'e', "MAX", {"max_bytes", OPTION_SIZE, AT(max_bytes), "64M", "the largest size", 1, 0x1p40}},
    {'f', "FACTOR", {"factor", OPTION_INT, AT(factor), "2", "from one size to the next", 2, 0x1p20}},
    {'n', "ITERS", {"iters", OPTION_INT, AT(iters), "20", "timed steps", 1, 1e7}},
    {'w', "WARMUP", {"warmup", OPTION_INT, AT(warmup), "5", "steps before those", 0, 1e7}},
    {0, "W", {"workload", OPTION_CHOICE, AT(workload), "sweep", "what to measure",
              .choice = workload_name}},
    {0, "N", {"keys", OPTION_INT, AT(keys), "10000", "how many, for --workload keys", 1,
              GKV_MAX_BATCH}},
    {0, "N", {"rows", OPTION_INT, AT(rows), "1000000", "of the table, for --workload embedding", 1,
              SKEW_MAX_ROWS}},
    {0, "N", {"dim", OPTION_INT, AT(dim), "64", "the length of its rows", 1, GKV_MAX_TABLE_DIM}},
    {0, "N", {"batch", OPTION_INT, AT(batch), "4096", "a rank's ids in a step", 1, GKV_MAX_IDS}},
    {0, "X", {"skew", OPTION_REAL, AT(skew), "1", "their exponent in Zipf's law; 0 is even", 0, 10}},
    {0, "PATH", {"trace", OPTION_TEXT, AT(trace), NULL, "the PARAM trace, for --workload param"}},
    {0, "CALL", {"step", OPTION_CHOICE, AT(step), "auto", "pushpull, allreduce, or auto by the mode",
                 .choice = step_name}},
    {0, "CODEC", {"codec", OPTION_CHOICE, AT(codec), NULL, "for both directions",
                  .choice = codec_name}},
    {0, NULL, {"in_place", OPTION_BOOL, AT(in_place), NULL, "the sum overwrites the input"}},
    {0, "DTYPE", {"dtype", OPTION_TEXT, AT(dtype), "f32", "of the tensors"}},
    {0, "MODE", {"mode", OPTION_CHOICE, AT(mode), NULL, "the same as -o mode=MODE",
                 .choice = options_mode_name}},
};
// clang-format on

/* A workload's defaults yield to the flags that were given, and so does one end of a sweep to the
 * other. */
static gkv_status settle_flags(invocation *call, fault *err)
{
    bench_settings *s = call->settings;
    if (!option_given(&call->flags, "workload") && (s->trace || option_given(&call->flags, "keys")))
        TRY(option_assign(&call->flags, 1, "workload", s->trace ? "param" : "keys", err));
    static const char *const of_table[] = {"rows", "dim", "batch", "skew"};
    for (size_t i = 0; i < COUNT_OF(of_table); i++)
        if (option_given(&call->flags, of_table[i]) &&
            workloads[s->workload].run != bench_embedding)
            return fault_set(err, GKV_E_INVALID, "--%s is for --workload embedding", of_table[i]);
    if ((workloads[s->workload].run == bench_replay) != (s->trace != NULL))
        return fault_set(err, GKV_E_INVALID, "--workload param and --trace PATH go together");

    bench_settings given = *s;
    option_set defaults = call->flags;
    TRY(option_parse(&defaults, 1, workloads[s->workload].defaults, err));
    bool has_min = option_given(&call->flags, "min_bytes");
    bool has_max = option_given(&call->flags, "max_bytes");
    s->min_bytes = has_min ? given.min_bytes : s->min_bytes;
    s->max_bytes = has_max ? given.max_bytes : max_u64(s->max_bytes, s->min_bytes);
    s->min_bytes = has_min ? s->min_bytes : min_u64(s->min_bytes, s->max_bytes);
    s->factor = option_given(&call->flags, "factor") ? given.factor : s->factor;
    s->iters = option_given(&call->flags, "iters") ? given.iters : s->iters;
    s->warmup = option_given(&call->flags, "warmup") ? given.warmup : s->warmup;
    if (s->min_bytes > s->max_bytes)
        return fault_set(err, GKV_E_INVALID, "-b %s is above -e %s", text_size(s->min_bytes).text,
                         text_size(s->max_bytes).text);
    return GKV_OK;
}

static gkv_status choose_dtype(bench *b, fault *err)
{
    const char *name = b->settings->dtype ? b->settings->dtype : "";
    char all[128] = "";
    for (b->dtype = GKV_DTYPE_NONE + 1; b->dtype < DTYPE_COUNT; b->dtype++) {
        if (strcasecmp(name, dtypes[b->dtype].name) == 0)
            return GKV_OK;
        text_append(all, sizeof all, " %s", dtypes[b->dtype].name);
    }
    return fault_set(err, GKV_E_INVALID, "--dtype %s: the choices are%s", name, all);
}

/* The check has to know the codecs. The stateless allreduce has to be told them. */
static gkv_status choose_codecs(bench *b, const invocation *call, fault *err)
{
    struct chosen {
        int codec, pull_codec;
        double threshold, ratio, pull_threshold, pull_ratio;
        bool zstd;
    } c = {0};
    static const option rows[] = {
        {"codec", OPTION_CHOICE, offsetof(struct chosen, codec), .choice = codec_name},
        {"pull_codec", OPTION_CHOICE, offsetof(struct chosen, pull_codec), .choice = codec_name},
        {"threshold", OPTION_REAL, offsetof(struct chosen, threshold), "0.5", "", 1e-30, 1e30},
        {"ratio", OPTION_REAL, offsetof(struct chosen, ratio), "0.01", "", 1e-9, 1},
        {"pull_threshold", OPTION_REAL, offsetof(struct chosen, pull_threshold)},
        {"pull_ratio", OPTION_REAL, offsetof(struct chosen, pull_ratio)},
        {"zstd", OPTION_BOOL, offsetof(struct chosen, zstd)},
    };
    option_set set = {rows, COUNT_OF(rows), &c};
    TRY(option_set_defaults(&set, err));
    for (const option *row = rows; row < rows + COUNT_OF(rows); row++) {
        const char *value = options_find(call, row->name);
        if (row->choice && option_given(&call->flags, "codec") &&
            !invocation_option(call, row->name))
            value = codec_name(b->settings->codec);
        if (!value)
            continue;
        char spelled[OPTION_VALUE_BYTES];
        TRY(option_assign(&set, 1, row->name, value, err));
        option_format(row, &c, spelled, sizeof spelled);
        text_append(b->key_options, sizeof b->key_options, "%s=%s ", row->name, spelled);
    }
    b->push_codec = (codec_params){(codec_id)c.codec, (float)c.threshold, (float)c.ratio};
    b->pull_codec = (codec_params){(codec_id)c.pull_codec,
                                   (float)(c.pull_threshold ? c.pull_threshold : c.threshold),
                                   (float)(c.pull_ratio ? c.pull_ratio : c.ratio)};
    if ((c.codec || c.pull_codec || c.zstd) && b->settings->in_place)
        return fault_set(err, GKV_E_INVALID,
                         "--in-place cannot measure compression, as its sums grow with every step");
    if ((c.codec || c.pull_codec) && b->dtype != GKV_DTYPE_F32)
        return fault_set(err, GKV_E_INVALID, "a codec is measured on f32, not on --dtype %s",
                         dtypes[b->dtype].name);
    return GKV_OK;
}

static gkv_status refuse_other_updates(const invocation *call, fault *err)
{
    static const char *const plain[][2] = {
        {"optimizer", "none"}, {"reduce", "sum"}, {"consistency", "sync"}};
    for (size_t i = 0; i < COUNT_OF(plain); i++) {
        const char *value = options_find(call, plain[i][0]);
        if (value && strcasecmp(value, plain[i][1]) != 0)
            return fault_set(err, GKV_E_INVALID, "%s=%s: a step is a plain sum, to be checked",
                             plain[i][0], value);
    }
    return GKV_OK;
}

static gkv_status join(bench *b, const invocation *call, fault *err)
{
    TRY(refuse_other_updates(call, err));
    char mode[32] = "";
    if (option_given(&call->flags, "mode"))
        text_append(mode, sizeof mode, "mode=%s", options_mode_name(b->settings->mode));
    char *options = invocation_options_text(call, mode);
    gkv_status status = options ? library(gkv_open(&b->kv, options), err) : fault_no_memory(err);
    free(options);
    TRY(status);
    b->rank = gkv_rank(b->kv);
    b->size = gkv_size(b->kv);
    if (b->rank < 0)
        return fault_set(err, GKV_E_INVALID, "role=observer: the benchmark is a worker");
    b->report.silent = b->rank != 0;
    b->pushpull = b->settings->step == STEP_AUTO ? strcmp(gkv_mode(b->kv), "ps") == 0
                                                 : b->settings->step == STEP_PUSHPULL;
    return GKV_OK;
}

static json_t *describe(const bench *b)
{
    if (!b->kv)
        return json_pack("{ss ss}", "workload", b->workload, "best", kernels_best()->name);
    const bench_settings *s = b->settings;
    if (workloads[s->workload].run == bench_embedding)
        return json_pack("{ss ss si sI sI sI sf ss ss}", "workload", b->workload, "mode",
                         gkv_mode(b->kv), "ranks", b->size, "rows", (json_int_t)s->rows, "dim",
                         (json_int_t)s->dim, "batch", (json_int_t)s->batch, "skew", s->skew,
                         "codec", codec_name(b->push_codec.id), "pull_codec",
                         codec_name(b->pull_codec.id));
    bool pushpull = b->pushpull && !s->trace;
    return json_pack("{ss ss si ss ss ss ss}", "workload", b->workload, "mode", gkv_mode(b->kv),
                     "ranks", b->size, "step", pushpull ? "pushpull" : "allreduce", "dtype",
                     dtypes[b->dtype].name, "codec", codec_name(b->push_codec.id), "pull_codec",
                     codec_name(b->pull_codec.id));
}

static gkv_status measure(bench *b, invocation *call, fault *err)
{
    TRY(settle_flags(call, err));
    TRY(choose_dtype(b, err));
    TRY(choose_codecs(b, call, err));
    const workload *chosen = &workloads[b->settings->workload];
    b->workload = chosen->name;
    if (chosen->run != bench_kernels)
        TRY(join(b, call, err));
    TRY(report_begin(&b->report, describe(b), err));
    TRY(chosen->run(b, err));
    report_end(&b->report);
    return GKV_OK;
}

static gkv_status run(invocation *call, fault *err)
{
    bench b = {.settings = call->settings, .report.json = call->json};
    gkv_status status = measure(&b, call, err);
    if (status != GKV_OK && b.kv)
        gkv_abort(b.kv, err->message);
    gkv_status closed = gkv_close(b.kv);
    report_fini(&b.report);
    TRY(status);
    TRY(library(closed, err));
    if (b.report.wrong > 0)
        return fault_set(err, GKV_E_DATA, "%" PRIu64 " values were wrong", b.report.wrong);
    return GKV_OK;
}

const command command_bench = {
    .name = "bench",
    .summary = "measure and check the exchange of gradients",
    .help = "The benchmark is an ordinary worker, so any launcher can start it. Rank 0\n"
            "prints the results. A step is a pushpull with servers, else an allreduce.\n"
            "\n"
            "Workloads:\n"
            "  sweep                       one tensor, of each size from MIN to MAX\n"
            "  resnet50, vgg16, bert-base  the model's tensors, in one batch\n"
            "  keys                        --keys tensors of MIN bytes, in one batch\n"
            "  priority                    an urgent key of MIN bytes behind one of MAX\n"
            "  embedding                   a table of --rows: grown, pulled and pushed\n"
            "  kernels                     sums and codecs on one core, with no network\n"
            "  param                       a replay of the collectives in --trace\n"
            "\n"
            "Examples:\n"
            "  gradkv run -n 4 -s 2 -- gradkv bench -b 4 -e 64M\n"
            "  mpirun -n 4 gradkv bench --workload resnet50 --codec bf16 --json\n"
            "  gradkv bench --workload kernels\n",
    .prints_data = true,
    FLAGS(bench_settings, flags),
    .run = run,
};
