/* What a round computes. */
#include "tests/system/workers.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

TestSuite(rounds, .timeout = 120);

TEST_RANKS(rounds, init_gives_everyone_rank_zeros_value, 3, NULL)
{
    gkv_tensor value = ramp(SPANS_SERVERS, (float)rank + 5);
    CHECK_OK(gkv_init(kv, "w", value, NULL));
    CHECK_RAMP(value, 5);

    ramp_fill(value, 9);
    CHECK_OK(gkv_init(kv, "w", value, NULL));
    CHECK_RAMP(value, 5);
}

TEST_RANKS(rounds, the_sum_replaces_the_value_at_any_length, 3, NULL)
{
    static const size_t lens[] = {0, 1, 7, 1023, 16384, 16385, 65537, SPANS_SERVERS};
    for (size_t i = 0; i < COUNT_OF(lens); i++) {
        const char *key = GKV_INT_KEY((int64_t)i);
        gkv_tensor in = ramp(lens[i], (float)rank + 1), out = ramp(lens[i], 0);
        CHECK_OK(gkv_init(kv, key, out, NULL));
        CHECK_OK(gkv_pushpull(kv, key, in, out));
        CHECK_RAMP(in, rank + 1);
        CHECK_RAMP(out, 6);

        CHECK_OK(gkv_pushpull(kv, key, out, out));
        CHECK_RAMP(out, 18);

        CHECK_OK(gkv_push(kv, key, in));
        CHECK_OK(gkv_pull(kv, key, out));
        CHECK_RAMP(out, 6);
    }
}

TEST_RANKS(rounds, a_world_of_one_works, 1, NULL)
{
    gkv_tensor value = ramp(SPANS_SERVERS, 3);
    CHECK_OK(gkv_init(kv, "w", value, "optimizer=sgd lr=0.5"));
    CHECK_OK(gkv_pushpull(kv, "w", ramp(SPANS_SERVERS, 2), value));
    CHECK_OK(gkv_barrier(kv));
    CHECK_RAMP(value, 2);
}

/* Writes a whole number of at most 7 bits, which every dtype holds exactly. */
static void store(gkv_tensor tensor, size_t i, int number)
{
    union {
        float value;
        uint32_t bits;
    } f32 = {(float)number};
    uint32_t sign = f32.bits >> 16 & 0x8000, rebiased = (f32.bits << 1 >> 14) - (112 << 10);
    union {
        float f32;
        double f64;
        uint16_t half;
        int64_t integer;
    } element = {.integer = number};
    if (tensor.dtype == GKV_DTYPE_F32)
        element.f32 = f32.value;
    else if (tensor.dtype == GKV_DTYPE_F64)
        element.f64 = number;
    else if (tensor.dtype == GKV_DTYPE_BF16)
        element.half = (uint16_t)(f32.bits >> 16);
    else if (tensor.dtype == GKV_DTYPE_F16 && number != 0)
        element.half = (uint16_t)(sign | rebiased);
    size_t size = gkv_dtype_size(tensor.dtype);
    memcpy((char *)tensor.data + i * size, &element, size);
}

/* Multiples of 3, so that the mean of three ranks is whole. */
static int contribution(gkv_dtype dtype, int rank, size_t i)
{
    int step = (int)((i / (size_t)(rank + 1) + (size_t)rank) % 13);
    return dtype == GKV_DTYPE_BOOL ? step % 2 : 3 * step - (dtype == GKV_DTYPE_U8 ? 0 : 18);
}

static int reduced(gkv_dtype dtype, const char *reduce, size_t i)
{
    int sum = 0, least = 127, most = -127;
    for (int rank = 0; rank < 3; rank++) {
        int value = contribution(dtype, rank, i);
        sum += value;
        least = value < least ? value : least;
        most = value > most ? value : most;
    }
    if (strcmp(reduce, "sum") == 0)
        return dtype == GKV_DTYPE_BOOL ? most : sum;
    if (strcmp(reduce, "mean") == 0)
        return sum / 3;
    return strcmp(reduce, "min") == 0 ? least : most;
}

static void check_reduction(gkv *kv, int rank, gkv_dtype dtype, const char *reduce)
{
    size_t len = 70001, bytes = len * gkv_dtype_size(dtype);
    gkv_tensor in = gkv_tensor_of(dtype, scratch_alloc(bytes), len), out = in, expected = in;
    out.data = scratch_alloc(bytes);
    expected.data = scratch_alloc(bytes);
    for (size_t i = 0; i < len; i++) {
        store(in, i, contribution(dtype, rank, i));
        store(expected, i, reduced(dtype, reduce, i));
    }
    const char *key = scratch_text("%s %s", gkv_dtype_name(dtype), reduce);
    const char *options = scratch_text("reduce=%s", reduce);
    CHECK_OK(gkv_init(kv, key, out, options));
    CHECK_OK(gkv_pushpull(kv, key, in, out));
    CHECK_THAT(memcmp(out.data, expected.data, bytes) == 0, "pushpull of %s", key);
    CHECK_OK(gkv_allreduce(kv, key, in, options));
    CHECK_THAT(memcmp(in.data, expected.data, bytes) == 0, "allreduce of %s", key);
}

TEST_RANKS(rounds, every_dtype_takes_every_reduction, 3, NULL)
{
    for (gkv_dtype dtype = GKV_DTYPE_F32; dtype <= GKV_DTYPE_BOOL; dtype++) {
        check_reduction(kv, rank, dtype, "sum");
        check_reduction(kv, rank, dtype, "min");
        check_reduction(kv, rank, dtype, "max");
        if (dtype <= GKV_DTYPE_BF16)
            check_reduction(kv, rank, dtype, "mean");
    }
}

TEST_RANKS(rounds, large_integers_stay_exact, 2, NULL)
{
    int64_t value = 0, part = (INT64_C(1) << 60) + 1 + rank;
    CHECK_OK(gkv_init(kv, "count", GKV_I64(&value, 1), "shape=scalar"));
    CHECK_OK(gkv_pushpull(kv, "count", GKV_I64(&part, 1), GKV_I64(&value, 1)));
    CHECK(value == (INT64_C(1) << 61) + 3);
}

TEST_RANKS(rounds, a_mean_of_large_halves_does_not_overflow, 8, NULL)
{
    const uint16_t sixty_thousand = 0x7b53;
    uint16_t values[100] = {0};
    gkv_tensor tensor = GKV_F16(values, COUNT_OF(values));
    CHECK_OK(gkv_init(kv, "h", tensor, "reduce=mean"));
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = sixty_thousand;
    CHECK_OK(gkv_pushpull(kv, "h", tensor, tensor));
    for (size_t i = 0; i < COUNT_OF(values); i++)
        CHECK(values[i] == sixty_thousand);
}

TEST_RANKS(rounds, a_value_beyond_its_codec_is_never_silent, 2, "log=off")
{
    float weight = 1, gradient = rank == 1 ? 1e6F : 1;
    gkv_tensor w = GKV_F32(&weight, 1), g = GKV_F32(&gradient, 1);
    gkv_request *request;
    CHECK_OK(gkv_init(kv, "trained", w, "optimizer=sgd lr=1 codec=fp16"));
    CHECK_OK(gkv_execute(kv, OP(GKV_PUSHPULL, .key = "trained", .in = g, .out = w), 1, &request));
    const gkv_result *result = gkv_request_result(request, 0);
    CHECK(weight == 1 && result->skipped_count == 1 && result->skipped[0] == 1);
    gkv_request_free(request);

    CHECK_OK(gkv_init(kv, "summed", w, "codec=fp16"));
    CHECK_OK(gkv_pushpull(kv, "summed", g, w));
    CHECK(weight == 1000001); /* what the codec cannot hold goes as it is */
}

static void push_weighted(gkv *kv, const char *key, gkv_tensor in, gkv_tensor out, double weight)
{
    gkv_op op = {GKV_PUSHPULL, GKV_WEIGHTED, key, in, out, .weight = weight};
    CHECK_OK(gkv_execute(kv, &op, 1, NULL));
}

TEST_RANKS(rounds, weights_scale_sums_and_means, 3, NULL)
{
    static const float factors[] = {8, 16, 32};
    static const double weights[] = {1, 2, 5};
    gkv_tensor in = ramp(SPANS_SERVERS, factors[rank]), out = ramp(SPANS_SERVERS, 0);
    CHECK_OK(gkv_init(kv, "sum", out, NULL));
    CHECK_OK(gkv_init(kv, "mean", out, "reduce=mean"));

    push_weighted(kv, "sum", in, out, weights[rank]);
    CHECK_RAMP(out, 200);
    push_weighted(kv, "mean", in, out, weights[rank]);
    CHECK_RAMP(out, 25);
    push_weighted(kv, "mean", in, out, 0);
    CHECK_RAMP(out, 25);

    CHECK_OK(gkv_pushpull(kv, "mean", rank == 0 ? GKV_NO_TENSOR : in, out));
    CHECK_RAMP(out, 24);
}

/* PyTorch's SGD, for one weight whose mean gradient is 2 / step. */
static void check_sgd(gkv *kv, int rank, double momentum, bool nesterov, double decay)
{
    const char *options = scratch_text(
        "optimizer=sgd lr=0.1 momentum=%g nesterov=%d weight_decay=%g", momentum, nesterov, decay);
    gkv_tensor weights = ramp(100003, 1), gradient = ramp(100003, 0);
    CHECK_OK(gkv_init(kv, options, weights, options));
    double weight = 1, velocity = 0;
    for (int step = 1; step <= 5; step++) {
        ramp_fill(gradient, (float)(1 + 2 * rank) / (float)step);
        CHECK_OK(gkv_pushpull(kv, options, gradient, weights));
        double slope = 2.0 / step + decay * weight;
        velocity = momentum * velocity + slope;
        weight -= 0.1 * (nesterov ? slope + momentum * velocity : velocity);
    }
    const float *got = weights.data, *expected = ramp(weights.len, (float)weight).data;
    for (size_t i = 0; i < weights.len; i++)
        CHECK_THAT(fabsf(got[i] / expected[i] - 1) < 1e-4F, "%s: %g, not %g", options, got[i],
                   expected[i]);
}

TEST_RANKS(rounds, sgd_follows_its_formula, 2, NULL)
{
    check_sgd(kv, rank, 0, false, 0);
    check_sgd(kv, rank, 0.9, false, 0);
    check_sgd(kv, rank, 0.9, true, 0.01);
}

TEST_RANKS(rounds, opposite_orders_do_not_deadlock, 2, NULL)
{
    enum { KEYS = 50, LEN = 300007 };
    gkv_tensor in = ramp(LEN, 0), out = ramp(LEN, 0);
    gkv_request *inits[KEYS];
    for (int i = 0; i < KEYS; i++)
        inits[i] =
            must_submit(kv, OP(GKV_INIT, .key = GKV_INT_KEY(rank ? KEYS - 1 - i : i), .in = in));
    for (int i = 0; i < KEYS; i++)
        CHECK_OK(finish(inits[i]));

    for (int round = 1; round <= 2; round++) {
        for (int i = 0; i < KEYS; i++) {
            int key = rank ? KEYS - 1 - i : i;
            ramp_fill(in, (float)(round * key + rank));
            CHECK_OK(gkv_push(kv, GKV_INT_KEY(key), in));
        }
    }
    for (int key = 0; key < KEYS; key++) {
        CHECK_OK(gkv_pull(kv, GKV_INT_KEY(key), out));
        CHECK_RAMP(out, 4 * key + 1);
    }
}

/* In f32 and in rank order these sum to 1. Other orders give 0 or 2. */
static void push_in_every_order(int rank, void *arg)
{
    static const float values[] = {1e8F, 1, -1e8F, 1};
    atomic_int *turn = arg;
    gkv *kv = must_open("deterministic=true");
    float sum = 0, nothing = 0;
    CHECK_OK(gkv_init(kv, "w", GKV_F32(&sum, 1), NULL));
    CHECK_OK(gkv_init(kv, "echo", GKV_F32(&nothing, 1), NULL));

    for (int code = 0, turns = 0; code < 256; code++) { /* two bits for each rank's place */
        int places = 0;
        for (int r = 0; r < 4; r++)
            places |= 1 << (code >> 2 * r & 3);
        if (places != 15)
            continue;
        AWAIT(*turn == turns + (code >> 2 * rank & 3));
        CHECK_OK(gkv_push(kv, "w", GKV_F32(&values[rank], 1)));
        CHECK_OK(gkv_pull(kv, "echo", GKV_F32(&nothing, 1))); /* lets the push arrive */
        ++*turn;
        CHECK_OK(gkv_pull(kv, "w", GKV_F32(&sum, 1)));
        CHECK_THAT(sum == 1, "order %#x gives %g", code, sum);
        turns += 4;
    }
    CHECK_OK(gkv_close(kv));
}

TEST_BOTH_MODES(rounds, deterministic_sums_ignore_arrival_order)
{
    ranks_run(4, push_in_every_order, scratch_shared(sizeof(atomic_int)));
}

static void train_on_noise(int rank, void *result)
{
    gkv *kv = must_open("deterministic=true optimizer=sgd lr=0.3 momentum=0.9");
    gkv_tensor weights = ramp(SPANS_SERVERS, 0.01F), gradient = ramp(SPANS_SERVERS, 0);
    CHECK_OK(gkv_init(kv, "w", weights, NULL));
    srand48(rank);
    for (int step = 0; step < 3; step++) {
        for (size_t i = 0; i < gradient.len; i++)
            ((float *)gradient.data)[i] = (float)(drand48() - 0.5);
        push_weighted(kv, "w", gradient, weights, rank + 1.5);
    }
    if (rank == 2)
        memcpy(result, weights.data, SPANS_SERVERS * sizeof(float));
    CHECK_OK(gkv_close(kv));
}

Test(rounds, deterministic_bits_ignore_the_mode_and_the_servers)
{
    size_t bytes = SPANS_SERVERS * sizeof(float);
    void *first = scratch_shared(bytes), *other = scratch_shared(bytes);
    use_daemon(daemon_start(ARGV("--threads", "1", "--sum", "scalar")));
    ranks_run(3, train_on_noise, first);
    for (int servers = 0; servers <= 3; servers += 3) {
        memset(other, 0, bytes);
        use_servers(servers);
        ranks_run(3, train_on_noise, other);
        CHECK_THAT(memcmp(first, other, bytes) == 0, "the bits differ with %d servers", servers);
    }
}
