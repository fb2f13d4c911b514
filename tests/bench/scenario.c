/* Workers for what `gradkv bench` does not measure. Rank 0 prints a line of JSON.
 *
 *     scenario keys COUNT BYTES STEPS   declares COUNT keys and trades them all in each step
 *     scenario overtake BYTES           trades small urgent keys behind one large push
 *     scenario checkpoint BYTES         trains, and takes checkpoints of that size
 *     scenario reload BYTES             checkpoints, restores, and reads as an observer
 *     scenario blocked SECONDS          counts rank 0's wake-ups while the others are that late
 *
 * It is also built against the last release, so it uses only what that has. */
#include "tests/bench/check.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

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

enum { KEYS = 32 };

typedef struct model {
    size_t len_elems; /* of each key */
    float *in, *out;
    char names[KEYS][24];
    gkv_op ops[KEYS];
} model;

/* Declares keys whose checkpoint has that size, and takes a first step. */
static void model_init(model *m, gkv *kv, size_t len_bytes)
{
    size_t len = m->len_elems = len_bytes / 2 / KEYS / sizeof(float); /* half is momentum */
    m->in = must_alloc(len, sizeof *m->in);
    m->out = must_alloc(KEYS * len, sizeof *m->out);
    fill_with_noise(m->in, len);
    for (size_t i = 0; i < KEYS; i++) {
        m->ops[i] = (gkv_op){.key = gkv_int_key(m->names[i], (int64_t)i),
                             .in = GKV_F32(m->in, len),
                             .out = GKV_F32(m->out + i * len, len)};
        check(gkv_init(kv, m->names[i], m->ops[i].in, "optimizer=sgd lr=0.01 momentum=0.9"));
    }
    time_batch(kv, m->ops, KEYS, GKV_PUSHPULL);
}

static void model_fini(model *m)
{
    free(m->out);
    free(m->in);
}

static void checkpoint(gkv *kv, size_t len_bytes)
{
    model m;
    model_init(&m, kv, len_bytes);
    double step_us = time_batch(kv, m.ops, KEYS, GKV_PUSHPULL), start_us = precise_now_us();
    check(gkv_checkpoint(kv, "state", 5, 0, NULL));
    double written_us = precise_now_us() - start_us;
    check_size(kv, len_bytes);

    gkv_request *written;
    time_batch(kv, m.ops, KEYS, GKV_PUSHPULL);
    start_us = precise_now_us();
    check(gkv_checkpoint(kv, "state", 5, 0, &written));
    double pause_us = precise_now_us() - start_us;
    double next_step_us = time_batch(kv, m.ops, KEYS, GKV_PUSHPULL);
    check(gkv_wait(written, GKV_FOREVER));
    check_size(kv, len_bytes);
    if (gkv_rank(kv) == 0)
        printf("{\"written_us\": %.1f, \"pause_us\": %.1f, \"step_us\": %.1f, "
               "\"next_step_us\": %.1f}\n",
               written_us, pause_us, step_us, next_step_us);
    gkv_request_free(written);
    model_fini(&m);
}

/* The median time in which an observer reads the whole model, which must be as in `expected`. */
static double time_observer(model *m, const float *expected)
{
    gkv *observer;
    check(gkv_open(&observer, "role=observer"));
    gkv_op pulls[KEYS];
    for (size_t i = 0; i < KEYS; i++)
        pulls[i] = (gkv_op){.key = m->names[i], .out = m->ops[i].out};
    double times_us[7];
    for (size_t i = 0; i < COUNT_OF(times_us); i++)
        times_us[i] = time_batch(observer, pulls, KEYS, GKV_PULL);
    check(gkv_close(observer));
    for (size_t i = 0; i < KEYS * m->len_elems; i++)
        if (m->out[i] != expected[i % m->len_elems])
            die("element %zu is not as it was at the checkpoint", i);
    return median(times_us, COUNT_OF(times_us));
}

static void reload(gkv *kv, size_t len_bytes)
{
    enum { REPEATS = 3 };
    model m;
    model_init(&m, kv, len_bytes);
    float *kept = must_alloc(m.len_elems, sizeof *kept); /* all keys have the same values */
    memcpy(kept, m.out, m.len_elems * sizeof *kept);

    double written_us[REPEATS], restored_us[REPEATS];
    for (size_t i = 0; i < REPEATS; i++) {
        check(gkv_barrier(kv));
        double start_us = precise_now_us();
        check(gkv_checkpoint(kv, "state", 5, 0, NULL));
        written_us[i] = precise_now_us() - start_us;
        time_batch(kv, m.ops, KEYS, GKV_PUSHPULL);

        gkv_list *state;
        check(gkv_barrier(kv));
        start_us = precise_now_us();
        check(gkv_restore(kv, &state));
        restored_us[i] = precise_now_us() - start_us;
        gkv_list_free(state);
    }
    check_size(kv, len_bytes);
    if (gkv_rank(kv) == 0)
        printf("{\"written_us\": %.1f, \"restored_us\": %.1f, \"read_us\": %.1f}\n",
               median(written_us, REPEATS), median(restored_us, REPEATS), time_observer(&m, kept));
    check(gkv_barrier(kv));
    free(kept);
    model_fini(&m);
}

/* How often the threads of this process have gone to sleep so far. */
static long count_sleeps(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw;
}

static void blocked(gkv *kv, unsigned late_s)
{
    float value = 0;
    gkv_tensor w = GKV_F32(&value, 1);
    check(gkv_init(kv, "w", w, NULL));
    check(gkv_pushpull(kv, "w", w, w));
    if (gkv_rank(kv) != 0)
        sleep(late_s);
    long before = count_sleeps();
    double start_us = precise_now_us();
    check(gkv_pushpull(kv, "w", w, w));
    if (gkv_rank(kv) == 0)
        printf("{\"wakeups_per_s\": %.2f}\n",
               (double)(count_sleeps() - before) * 1e6 / (precise_now_us() - start_us));
}

int main(int argc, char **argv)
{
    const char *name = argc == 3 ? argv[1] : "";
    gkv *kv;
    check(gkv_open(&kv, NULL));
    if (argc == 5 && strcmp(argv[1], "keys") == 0)
        keys(kv, must_parse(argv[2]), must_parse(argv[3]) / sizeof(float), must_parse(argv[4]));
    else if (strcmp(name, "overtake") == 0)
        overtake(kv, must_parse(argv[2]) / sizeof(float));
    else if (strcmp(name, "checkpoint") == 0)
        checkpoint(kv, must_parse(argv[2]));
    else if (strcmp(name, "reload") == 0)
        reload(kv, must_parse(argv[2]));
    else if (strcmp(name, "blocked") == 0)
        blocked(kv, (unsigned)must_parse(argv[2]));
    else
        die("usage: scenario keys COUNT BYTES STEPS | overtake BYTES | checkpoint BYTES | "
            "reload BYTES | blocked SECONDS");
    check(gkv_close(kv));
    return 0;
}
