/* Workers for what `gradkv bench` does not measure. Rank 0 prints a line of JSON.
 *
 *     scenario keys COUNT BYTES STEPS   declares COUNT keys and trades them all in each step
 *     scenario overtake BYTES           trades small urgent keys behind one large push
 *     scenario checkpoint BYTES         trains, and takes checkpoints of that size */
#include "gradkv.h"
#include "tests/bench/trial.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(gkv_status status)
{
    if (status != GKV_OK)
        die("%s", gkv_error());
}

static double time_batch(gkv *kv, gkv_op *ops, size_t count, gkv_op_kind kind)
{
    for (size_t i = 0; i < count; i++)
        ops[i].kind = kind;
    double start_us = precise_now_us();
    check(gkv_execute(kv, ops, count, NULL));
    return precise_now_us() - start_us;
}

static void keys(gkv *kv, size_t count, size_t len, size_t steps)
{
    float *in = must_alloc(count * len, sizeof *in), *out = must_alloc(count * len, sizeof *out);
    char(*names)[24] = must_alloc(count, sizeof *names);
    gkv_op *ops = must_alloc(count, sizeof *ops);
    double *times_us = must_alloc(steps, sizeof *times_us);
    for (size_t i = 0; i < count * len; i++)
        in[i] = 1;
    for (size_t i = 0; i < count; i++)
        ops[i] = (gkv_op){.key = gkv_int_key(names[i], (int64_t)i),
                          .in = GKV_F32(in + i * len, len),
                          .out = GKV_F32(out + i * len, len)};

    double init_us = time_batch(kv, ops, count, GKV_INIT);
    time_batch(kv, ops, count, GKV_PUSHPULL);
    for (size_t step = 0; step < steps; step++)
        times_us[step] = time_batch(kv, ops, count, GKV_PUSHPULL);
    if (gkv_rank(kv) == 0)
        printf("{\"init_us\": %.1f, \"p50_us\": %.1f}\n", init_us, median(times_us, steps));
    free(times_us);
    free(ops);
    free(names);
    free(out);
    free(in);
}

/* The urgent key is traded again and again while the push lasts, and its slowest trade counts. */
static void overtake(gkv *kv, size_t len)
{
    float *large = must_alloc(len, sizeof *large), small[256] = {0};
    gkv_tensor urgent = GKV_F32(small, COUNT_OF(small));
    check(gkv_init(kv, "large", GKV_F32(large, len), NULL));
    check(gkv_init(kv, "urgent", urgent, "priority=10"));

    gkv_request *push;
    gkv_op op = {.kind = GKV_PUSH, .key = "large", .in = GKV_F32(large, len)};
    double start_us = precise_now_us(), slowest_us = 0;
    check(gkv_submit(kv, &op, 1, &push));
    do {
        double trade_us = precise_now_us();
        check(gkv_pushpull(kv, "urgent", urgent, urgent));
        trade_us = precise_now_us() - trade_us;
        slowest_us = trade_us > slowest_us ? trade_us : slowest_us;
    } while (gkv_wait(push, 0.05) == GKV_E_PENDING);
    check(gkv_wait(push, 0));
    printf("{\"push_us\": %.1f, \"urgent_us\": %.1f}\n", precise_now_us() - start_us, slowest_us);
    gkv_request_free(push);
    free(large);
}

/* Checkpoints must not get off lightly by compressing their values. */
static void fill_with_noise(float *values, size_t len)
{
    uint64_t state = 1;
    for (size_t i = 0; i < len; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        values[i] = (float)(int32_t)(state >> 32) * 0x1p-31F;
    }
}

static void check_size(gkv *kv, size_t len_bytes)
{
    gkv_list *list;
    check(gkv_checkpoints(kv, false, &list));
    const gkv_checkpoint_info *newest = gkv_list_checkpoint(list, 0);
    if (!newest || *newest->problem || newest->bytes < len_bytes)
        die("the checkpoint is not whole, or is smaller than %zu bytes", len_bytes);
    gkv_list_free(list);
}

static void checkpoint(gkv *kv, size_t len_bytes)
{
    enum { KEYS = 32 };
    size_t len = len_bytes / 2 / KEYS / sizeof(float); /* the other half is momentum */
    float *in = must_alloc(len, sizeof *in), *out = must_alloc(KEYS * len, sizeof *out);
    fill_with_noise(in, len);
    char names[KEYS][24];
    gkv_op ops[KEYS];
    for (size_t i = 0; i < KEYS; i++) {
        ops[i] = (gkv_op){.key = gkv_int_key(names[i], (int64_t)i),
                          .in = GKV_F32(in, len),
                          .out = GKV_F32(out + i * len, len)};
        check(gkv_init(kv, names[i], ops[i].in, "optimizer=sgd lr=0.01 momentum=0.9"));
    }
    time_batch(kv, ops, KEYS, GKV_PUSHPULL);
    double step_us = time_batch(kv, ops, KEYS, GKV_PUSHPULL), start_us = precise_now_us();
    check(gkv_checkpoint(kv, "state", 5, 0, NULL));
    double written_us = precise_now_us() - start_us;
    check_size(kv, len_bytes);

    gkv_request *written;
    time_batch(kv, ops, KEYS, GKV_PUSHPULL);
    start_us = precise_now_us();
    check(gkv_checkpoint(kv, "state", 5, 0, &written));
    double pause_us = precise_now_us() - start_us;
    double next_step_us = time_batch(kv, ops, KEYS, GKV_PUSHPULL);
    check(gkv_wait(written, GKV_FOREVER));
    check_size(kv, len_bytes);
    if (gkv_rank(kv) == 0)
        printf("{\"written_us\": %.1f, \"pause_us\": %.1f, \"step_us\": %.1f, "
               "\"next_step_us\": %.1f}\n",
               written_us, pause_us, step_us, next_step_us);
    gkv_request_free(written);
    free(out);
    free(in);
}

int main(int argc, char **argv)
{
    bool many_keys = argc == 5 && strcmp(argv[1], "keys") == 0;
    bool checkpoints = argc == 3 && strcmp(argv[1], "checkpoint") == 0;
    if (!many_keys && !checkpoints && (argc != 3 || strcmp(argv[1], "overtake") != 0))
        die("usage: scenario keys COUNT BYTES STEPS | overtake BYTES | checkpoint BYTES");
    gkv *kv;
    check(gkv_open(&kv, NULL));
    if (many_keys)
        keys(kv, must_parse(argv[2]), must_parse(argv[3]) / sizeof(float), must_parse(argv[4]));
    else if (checkpoints)
        checkpoint(kv, must_parse(argv[2]));
    else
        overtake(kv, must_parse(argv[2]) / sizeof(float));
    check(gkv_close(kv));
    return 0;
}
