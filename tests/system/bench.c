#include "tests/system/workers.h"

#include <jansson.h>
#include <string.h>

TestSuite(bench, .timeout = 120);

static json_t *rows;

/* Runs `gradkv run RUN -- gradkv bench BENCH`, which must find no wrong value. */
static void bench(const char *run_flags, const char *bench_flags, size_t row_count)
{
    const char *out = RUN_OK("sh", "-c", "exec \"$0\" run $1 -- gradkv bench --json -n3 -w1 $2",
                             GRADKV, run_flags, bench_flags);
    json_decref(rows);
    rows = json_loads(out, 0, NULL);
    cr_assert_eq(json_array_size(rows), row_count, "%s %s: %s", run_flags, bench_flags, out);
    for (size_t i = 0; i < row_count; i++) {
        const json_t *wrong = json_object_get(json_array_get(rows, i), "wrong");
        cr_assert(json_is_integer(wrong) && json_integer_value(wrong) == 0);
    }
}

static double number(size_t row, const char *name)
{
    const json_t *member = json_object_get(json_array_get(rows, row), name);
    cr_assert(json_is_number(member), "row %zu has no %s", row, name);
    return json_number_value(member);
}

static const char *text(size_t row, const char *name)
{
    return json_string_value(json_object_get(json_array_get(rows, row), name));
}

static const char *const modes[] = {"-n3 -s2", "-n3 --mode allreduce"};

Test(bench, a_sweep_follows_the_conventions_in_both_modes)
{
    for (size_t mode = 0; mode < 2; mode++) {
        bench(modes[mode], "-b 4 -e 1M -f 8", 7);
        cr_assert_str_eq(text(0, "step"), mode ? "allreduce" : "pushpull");
        for (size_t i = 0; i < 7; i++) {
            double algbw = number(i, "bytes") / (number(i, "p50_us") / 1e6) / 1e9;
            cr_assert_eq(number(i, "bytes"), 4 << 3 * i);
            cr_assert_leq(number(i, "p50_us"), number(i, "p95_us"));
            cr_assert_float_eq(number(i, "algbw_gbs"), algbw, algbw / 1e4);
            cr_assert_float_eq(number(i, "busbw_gbs"), algbw * 4 / 3, algbw / 1e4);
        }
        double expected_bytes = (mode ? 4.0 / 3 : 1) * 2 * MIB;
        cr_assert_float_eq(number(6, "wire_bytes"), expected_bytes, expected_bytes / 20);
    }
}

Test(bench, either_step_and_other_dtypes_work_in_either_mode)
{
    bench(modes[0], "-b 100K -e 100K --step allreduce --dtype bf16", 1);
    cr_assert_str_eq(text(0, "step"), "allreduce");
    bench(modes[1], "-b 100K -e 100K --step pushpull --dtype i64", 1);
    cr_assert_str_eq(text(0, "step"), "pushpull");
}

Test(bench, sums_in_place_pass_the_check)
{
    for (size_t mode = 0; mode < 2; mode++)
        bench(modes[mode], "-b 4 -e 1M -f 512 --in-place", 3);
}

Test(bench, codecs_pass_the_check_and_shrink_the_wire)
{
    static const struct {
        const char *flags;
        double most_bytes; /* of an element */
    } codecs[] = {
        {"--codec fp16", 2.1},
        {"--codec bf16", 2.1},
        {"--codec int8", 1.2},
        {"--codec int4", 0.6},
        {"--codec 2bit", 0.3},
        {"--codec 1bit", 0.2},
        {"--codec topk -o ratio=0.02", 0.2},
        {"-o zstd=on", 3.9},
    };
    for (size_t i = 0; i < 2 * COUNT_OF(codecs); i++) {
        bench(modes[i % 2], scratch_text("-b 1000004 -e 1000004 %s", codecs[i / 2].flags), 1);
        double elements = 250001 * (i % 2 ? 4.0 / 3 : 1) * 2;
        cr_assert_lt(number(0, "wire_bytes") / elements, codecs[i / 2].most_bytes, "%s %s",
                     modes[i % 2], codecs[i / 2].flags);
    }
}

/* Rank 1 makes the calls that a benchmark of one step makes, but contributes zeros. */
static void push_zeros(int rank UNUSED, void *arg UNUSED)
{
    gkv *kv = must_open(NULL);
    float values[100] = {0}, out[100];
    double time_us = 0;
    int64_t counts[3] = {0};
    for (int step = 0; step < 2; step++) {
        gkv_op op = {GKV_ALLREDUCE, 0, "bench/1/0", GKV_F32(values, 100), GKV_F32(out, 100)};
        CHECK_OK(gkv_execute(kv, &op, 1, NULL));
        CHECK_OK(gkv_barrier(kv));
    }
    int64_t hash;
    CHECK_OK(gkv_broadcast(kv, "bench/hash", GKV_I64(&hash, 1), 0));
    CHECK_OK(gkv_allreduce(kv, "bench/times", GKV_F64(&time_us, 1), "reduce=mean"));
    CHECK_OK(gkv_allreduce(kv, "bench/totals", GKV_I64(counts, 3), NULL));
    CHECK_OK(gkv_close(kv));
}

Test(bench, a_wrong_sum_fails_the_run)
{
    use_servers(1);
    process *other = rank_start(1, 2, push_zeros, NULL);
    process *p = RUN(GRADKV, "bench", "-orank=0", "-osize=2", "--step=allreduce", "-b400", "-e400",
                     "-n1", "-w0");
    process_expect(other, 0);
    cr_assert_eq(p->status, 1);
    CHECK_CONTAINS(p->err, "200 values were wrong");
}

Test(bench, a_model_is_one_batch)
{
    bench("-n2", "--workload resnet50 -n1 -w0", 1);
    cr_assert(number(0, "tensors") == 161 && number(0, "bytes") == 25557032 * 4);
}

Test(bench, many_keys_are_one_batch_and_are_removed)
{
    use_servers(1);
    bench("-n2 --job many", "--workload keys --keys 3000 -b 64", 1);
    cr_assert(number(0, "tensors") == 3000 && number(0, "bytes") == 3000 * 64);

    gkv *kv = must_open("role=observer job=many");
    gkv_list *keys;
    CHECK_OK(gkv_keys(kv, NULL, &keys));
    cr_assert_eq(gkv_list_count(keys), 0);
    gkv_list_free(keys);
    CHECK_OK(gkv_close(kv));
}

Test(bench, priority_times_the_small_key_alone_and_behind_the_large)
{
    bench("-n2", "--workload priority -e 4M", 3);
    cr_assert_str_eq(text(2, "name"), "small behind large");
    cr_assert(number(1, "bytes") == 4 * MIB && number(2, "bytes") == 4 * KIB);
    cr_assert_gt(number(1, "min_us"), number(2, "min_us")); /* it lies within the large one */
}

Test(bench, a_trace_is_replayed_in_both_modes)
{
    for (size_t mode = 0; mode < 2; mode++) {
        bench(modes[mode], "--trace " SOURCE_DIR "/tests/data/param-trace.json", 6);
        cr_assert_str_eq(text(0, "name"), "all_reduce");
        cr_assert_eq(number(0, "bytes"), 100000 * 4 + 1024 * 2 + 4);
        cr_assert_str_eq(text(5, "name"), "trace");
        cr_assert_eq(number(5, "tensors"), 7);
    }
}

Test(bench, kernels_cover_blas_and_every_codec)
{
    const char *out = RUN_OK(GRADKV, "bench", "--workload", "kernels", "-b40004", "-e40004", "-n1");
    static const char *const names[] = {"sum scalar", "sum blas", "fp16 encode", "topk decode"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        CHECK_CONTAINS(out, names[i]);
}

Test(bench, mistakes_are_named)
{
    static const char *const mistakes[][2] = {
        {"-b 2M -e 1M", "is above -e"},
        {"--workload resnet", "did you mean 'resnet50'"},
        {"--workload param", "--trace PATH"},
        {"--dtype float", "f32 f64"},
        {"--codec int8 --dtype i32", "measured on f32"},
        {"-o optimizer=sgd", "plain sum"},
        {"--in-place --codec bf16", "cannot measure compression"},
    };
    for (size_t i = 0; i < COUNT_OF(mistakes); i++) {
        process *p = RUN("sh", "-c", "exec \"$0\" bench $1", GRADKV, mistakes[i][0]);
        CHECK_CONTAINS(p->err, mistakes[i][1]);
        cr_assert_eq(p->status, 2);
    }
}

Test(bench, a_table_is_grown_pulled_and_pushed)
{
    const char *flags = "--workload embedding --rows 10007 --dim 20 --batch 1000";
    for (size_t mode = 0; mode < 2; mode++) {
        bench(modes[mode], scratch_text("%s %s", flags, mode ? "--codec int8" : "--skew 0"), 3);
        cr_assert_str_eq(text(1, "name"), "pull");
        cr_assert_eq(number(0, "iters"), 4);
        cr_assert_eq(number(1, "bytes"), 80000);
        cr_assert_float_eq(number(1, "rows_per_s") * number(1, "p50_us") / 1e6, 3000, 1);
    }
    CHECK_CONTAINS(RUN(GRADKV, "bench", "--rows", "5")->err, "is for --workload embedding");
}
