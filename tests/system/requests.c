/* Batches, waits, callbacks and threads. */
#include "tests/system/workers.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

TestSuite(requests, .timeout = 120);

TEST_RANKS(requests, a_batch_trades_many_keys_at_once, 2, NULL)
{
    enum { KEYS = 300 };
    gkv_op inits[KEYS], trades[KEYS];
    for (int i = 0; i < KEYS; i++) {
        const char *key = scratch_text("layer%d", i);
        size_t len = i % 100 ? (size_t)i : SPANS_SERVERS;
        inits[i] = (gkv_op){GKV_INIT, .key = key, .in = ramp(len, 0)};
        trades[i] = (gkv_op){GKV_PUSHPULL, .key = key, .in = ramp(len, (float)(i + rank)),
                             .out = inits[i].in};
    }
    gkv_request *declared, *traded;
    CHECK_OK(gkv_execute(kv, inits, KEYS, &declared));
    CHECK_OK(gkv_execute(kv, trades, KEYS, &traded));
    for (size_t i = 0; i < KEYS; i++) {
        CHECK_RAMP(trades[i].out, 2 * i + 1);
        CHECK(gkv_request_result(traded, i)->version ==
              gkv_request_result(declared, i)->version + 1);
    }
    CHECK(!gkv_request_result(traded, KEYS));
    gkv_request_free(declared);
    gkv_request_free(traded);
}

TEST_RANKS(requests, pushes_of_one_key_in_a_batch_count_as_one, 2, NULL)
{
    gkv_tensor out = ramp(1000, 0);
    CHECK_OK(gkv_init(kv, "w", out, NULL));
    gkv_op pushes[] = {{GKV_PUSH, .key = "w", .in = ramp(1000, 1)},
                       {GKV_PUSH, .key = "w", .in = ramp(1000, 10)}};
    CHECK_OK(gkv_execute(kv, pushes, rank == 0 ? 2 : 1, NULL));
    CHECK_OK(gkv_pull(kv, "w", out));
    CHECK_RAMP(out, 12);
}

/* Rank 1 is left knowing the old key, of 4 elements. */
static void lengthen_key_to_16(gkv *kv, int rank)
{
    CHECK_OK(gkv_init(kv, "w", ramp(4, 0), NULL));
    CHECK_OK(gkv_barrier(kv));
    if (rank == 0) {
        CHECK_OK(gkv_delete(kv, "w"));
        CHECK_OK(gkv_set(kv, "w", ramp(16, 0)));
    }
    CHECK_OK(gkv_barrier(kv));
}

TEST_RANKS(requests, any_push_of_a_batch_finds_a_key_that_was_replaced, 2, NULL)
{
    lengthen_key_to_16(kv, rank);
    gkv_tensor out = ramp(16, 0);
    gkv_op pushes[] = {{GKV_PUSH, .key = "w"}, {GKV_PUSH, .key = "w", .in = ramp(16, 1)}};
    CHECK_OK(gkv_execute(kv, pushes, 2, NULL));
    CHECK_OK(gkv_pull(kv, "w", out));
    CHECK_RAMP(out, 2);
}

/* The pull learns of the new key only after the pushes have been checked against the old one. */
static void push_too_little(int rank, void *arg UNUSED)
{
    gkv *kv = must_open(NULL);
    lengthen_key_to_16(kv, rank);
    gkv_barrier(kv); /* so that the end of the run can overtake only this one's answers */
    gkv_op batch[] = {{GKV_PULL, .key = "w", .out = ramp(4, 0)},
                      {GKV_PUSH, .key = "w"},
                      {GKV_PUSH, .key = "w", .in = ramp(4, 1)}};
    if (rank == 0)
        CHECK(gkv_pushpull(kv, "w", ramp(16, 1), ramp(16, 0)) != GKV_OK);
    else
        CHECK_STATUS(gkv_execute(kv, batch, 3, NULL), GKV_E_MISMATCH);
    gkv_close(kv);
}

Test(requests, no_round_closes_with_a_push_that_is_shorter_than_its_new_key)
{
    use_servers(1);
    ranks_run(2, push_too_little, NULL);
}

/* No request that names the key is checked until rank 0 has called this too. */
static void hold_up_at(gkv *kv, const char *key, gkv_request *out[2])
{
    out[0] = must_submit(kv, OP(GKV_PUSH, .key = key));
    out[1] = must_submit(kv, OP(GKV_INIT, .key = key, .in = ramp(1, 0)));
}

TEST_RANKS(requests, a_batch_whose_key_is_replaced_before_its_launch_pushes_nothing, 2, NULL)
{
    CHECK_OK(gkv_init(kv, "x", ramp(1, 0), NULL));
    CHECK_OK(gkv_init(kv, "y", ramp(1, 0), NULL));
    lengthen_key_to_16(kv, rank);
    gkv_request *held[4] = {0}, *pulled = NULL, *pushed = NULL;
    if (rank == 1) {
        hold_up_at(kv, "x", held);
        hold_up_at(kv, "y", held + 2);
        gkv_op pulls[] = {{GKV_PULL, .key = "w", .out = ramp(4, 0)},
                          {GKV_PULL, .key = "x", .out = ramp(1, 0)}};
        gkv_op pushes[] = {{GKV_PUSH, .key = "w", .in = ramp(4, 1)},
                           {GKV_PUSH, .key = "w", .in = ramp(4, 1)},
                           {GKV_PUSH, .key = "y"}};
        CHECK_OK(gkv_submit(kv, pulls, 2, &pulled));
        CHECK_OK(gkv_submit(kv, pushes, 3, &pushed));
    }
    CHECK_OK(gkv_allreduce(kv, "submitted", ramp(1, 0), NULL));
    if (rank == 0)
        hold_up_at(kv, "x", held);
    else
        CHECK_STATUS(finish(pulled), GKV_E_MISMATCH);
    CHECK_OK(gkv_allreduce(kv, "pulled", ramp(1, 0), NULL));
    if (rank == 0)
        hold_up_at(kv, "y", held + 2);
    else
        CHECK_STATUS(finish(pushed), GKV_E_MISMATCH);
    for (size_t i = 0; i < 4; i++)
        CHECK_OK(finish(held[i]));
    CHECK_OK(gkv_barrier(kv));
}

TEST_RANKS(requests, a_batch_with_a_misfit_pushes_nothing, 2, NULL)
{
    gkv_tensor a = ramp(100, 1), b = ramp(100, 1);
    CHECK_OK(gkv_init(kv, "a", a, "optimizer=add reduce=sum"));
    CHECK_OK(gkv_init(kv, "b", b, NULL));
    gkv_op pushes[] = {{GKV_PUSH, .key = "a", .in = a}, {GKV_PUSH, .key = "b", .in = ramp(99, 1)}};
    CHECK_STATUS(gkv_execute(kv, pushes, 2, NULL), GKV_E_MISMATCH);
    CHECK_CONTAINS(gkv_error(), "'b'");
    CHECK_CONTAINS(gkv_error(), "99");
    CHECK_CONTAINS(gkv_error(), "100");

    CHECK_OK(gkv_pushpull(kv, "a", a, a));
    CHECK_RAMP(a, 3);
}

TEST_RANKS(requests, bad_arguments_are_refused_and_change_nothing, 1, NULL)
{
    gkv_tensor w = ramp(8, 1);
    char *long_key = memset(scratch_alloc(GKV_MAX_KEY_BYTES + 2), 'k', GKV_MAX_KEY_BYTES + 1);
    CHECK_OK(gkv_init(kv, long_key + 1, w, NULL));
    CHECK_OK(gkv_init(kv, "w", w, NULL));

    CHECK_STATUS(gkv_init(kv, long_key, w, NULL), GKV_E_INVALID);
    CHECK_STATUS(gkv_init(kv, NULL, w, NULL), GKV_E_INVALID);
    CHECK_STATUS(gkv_init(kv, "\xff", w, NULL), GKV_E_INVALID);
    CHECK_STATUS(gkv_init(kv, "x", GKV_F32(NULL, 8), NULL), GKV_E_INVALID);
    CHECK_STATUS(gkv_init(kv, "x", gkv_tensor_of((gkv_dtype)99, w.data, 8), NULL), GKV_E_INVALID);
    CHECK(gkv_init(kv, "x", GKV_F32(w.data, UINT64_MAX / 2), NULL) != GKV_OK);
    CHECK(gkv_init(kv, "x", w, "shape=3x3") != GKV_OK);
    CHECK_STATUS(gkv_init(kv, "x", w, "momentun=0.9"), GKV_E_INVALID);
    CHECK_CONTAINS(gkv_error(), "'momentum'");
    CHECK_STATUS(gkv_pull(kv, "x", w), GKV_E_NOT_FOUND);
    CHECK_STATUS(gkv_push(kv, "x", w), GKV_E_NOT_FOUND);
    CHECK_STATUS(gkv_pull(kv, "w", GKV_I32(w.data, 8)), GKV_E_MISMATCH);
    CHECK_STATUS(gkv_execute(kv, OP((gkv_op_kind)99, .key = "w"), 1, NULL), GKV_E_INVALID);
    CHECK_STATUS(gkv_execute(kv, OP(GKV_PUSH, GKV_WEIGHTED, "w", w, .weight = -1), 1, NULL),
                 GKV_E_INVALID);
    CHECK_STATUS(gkv_execute(kv, OP(GKV_PUSH, GKV_WEIGHTED, "w", w, .weight = NAN), 1, NULL),
                 GKV_E_INVALID);

    CHECK_OK(gkv_health(kv));
    CHECK_OK(gkv_pull(kv, "w", w));
    CHECK_RAMP(w, 1);
}

TEST_RANKS(requests, a_wait_that_runs_out_leaves_the_request_going, 2, NULL)
{
    gkv_tensor w = ramp(1000, 1);
    CHECK_OK(gkv_init(kv, "w", w, NULL));
    if (rank == 1) {
        CHECK_OK(gkv_barrier(kv));
        CHECK_OK(gkv_push(kv, "w", w));
        return;
    }
    gkv_request *request = must_submit(kv, OP(GKV_PUSHPULL, .key = "w", .in = w, .out = w));
    CHECK_STATUS(gkv_wait(request, 0), GKV_E_PENDING);
    CHECK_STATUS(gkv_wait(request, 0.05), GKV_E_PENDING);
    CHECK(!gkv_request_result(request, 0));
    CHECK_OK(gkv_barrier(kv));
    CHECK_OK(gkv_wait(request, GKV_FOREVER));
    CHECK_OK(finish(request));
    CHECK_RAMP(w, 2);
}

TEST_RANKS(requests, a_blocking_push_waits_for_no_other_rank, 2, NULL)
{
    gkv_tensor w = ramp(SPANS_SERVERS, 0);
    CHECK_OK(gkv_init(kv, "w", w, "optimizer=add reduce=sum"));
    if (rank == 1)
        CHECK_OK(gkv_barrier(kv));
    for (int round = 1; round <= 4; round++) {
        ramp_fill(w, (float)round);
        CHECK_OK(gkv_push(kv, "w", w));
    }
    if (rank == 0)
        CHECK_OK(gkv_barrier(kv));
    CHECK_OK(gkv_pull(kv, "w", w));
    CHECK_RAMP(w, 20);
}

typedef struct parcel {
    gkv_tensor tensor;
    int expected;
    atomic_int *delivered;
} parcel;

static void check_and_free(void *arg, gkv_request *request, gkv_status status)
{
    parcel *p = arg;
    CHECK_OK(status);
    CHECK_RAMP(p->tensor, p->expected);
    ramp_fill(p->tensor, NAN);
    free(p->tensor.data);
    gkv_request_free(request);
    ++*p->delivered;
}

TEST_RANKS(requests, a_buffer_may_be_freed_on_completion, 3, NULL)
{
    enum { ROUNDS = 40, LEN = 200003 };
    parcel parcels[ROUNDS];
    atomic_int delivered = 0;
    CHECK_OK(gkv_init(kv, "w", ramp(LEN, 0), NULL));
    for (int i = 0; i < ROUNDS; i++) {
        gkv_tensor tensor = GKV_F32(malloc(LEN * sizeof(float)), LEN);
        ramp_fill(tensor, (float)(i + rank));
        bool pulls = i % 4;
        parcels[i] = (parcel){tensor, pulls ? 3 * i + 3 : i + rank, &delivered};
        gkv_op op = {pulls ? GKV_PUSHPULL : GKV_PUSH, .key = "w", .in = tensor,
                     .out = pulls ? tensor : GKV_NO_TENSOR};
        CHECK_OK(gkv_on_complete(must_submit(kv, &op), check_and_free, &parcels[i]));
    }
    AWAIT(delivered == ROUNDS);
}

typedef struct chain {
    gkv *kv;
    gkv_op op;
    atomic_int left;
} chain;

static void submit_next(void *arg, gkv_request *request, gkv_status status)
{
    chain *c = arg;
    CHECK_OK(status);
    gkv_request_free(request);
    if (--c->left > 0)
        CHECK_OK(gkv_on_complete(must_submit(c->kv, &c->op), submit_next, c));
}

TEST_RANKS(requests, a_callback_may_submit, 2, NULL)
{
    gkv_tensor w = ramp(100, 1);
    CHECK_OK(gkv_init(kv, "w", w, NULL));
    chain c = {kv, {GKV_PUSHPULL, .key = "w", .in = w, .out = w}, 10};
    CHECK_OK(gkv_on_complete(must_submit(kv, &c.op), submit_next, &c));
    AWAIT(c.left == 0);
    CHECK_RAMP(w, 1024);
}

static void count_call(void *calls, gkv_request *request UNUSED, gkv_status status)
{
    CHECK_OK(status);
    ++*(atomic_int *)calls;
}

TEST_RANKS(requests, a_late_callback_runs_at_once_and_a_second_is_refused, 1, NULL)
{
    gkv_request *request;
    atomic_int calls = 0;
    CHECK_OK(gkv_execute(kv, &(gkv_op){GKV_INIT, .key = "w", .in = ramp(1, 1)}, 1, &request));
    CHECK_OK(gkv_on_complete(request, count_call, &calls));
    CHECK(calls == 1);
    CHECK_STATUS(gkv_on_complete(request, count_call, &calls), GKV_E_INVALID);
    CHECK(calls == 1);
    gkv_request_free(request);
}

static void close_with_requests_open(int rank UNUSED, void *arg UNUSED)
{
    gkv *kv = must_open(NULL);
    gkv_tensor w = ramp(SPANS_SERVERS, 1), out = ramp(SPANS_SERVERS, 0);
    atomic_int calls = 0;
    CHECK_OK(gkv_init(kv, "w", w, "optimizer=add reduce=sum"));
    gkv_request *given_up = must_submit(kv, OP(GKV_PUSH, .key = "w", .in = w));
    CHECK_OK(gkv_on_complete(given_up, count_call, &calls));
    gkv_request_free(given_up);
    gkv_request *kept = must_submit(kv, OP(GKV_PUSHPULL, .key = "w", .in = w, .out = out));
    CHECK_OK(gkv_close(kv));
    CHECK(calls == 1);
    CHECK_OK(finish(kept));
    CHECK_RAMP(out, 5);
}

TEST_BOTH_MODES(requests, close_finishes_what_is_open)
{
    ranks_run(2, close_with_requests_open, NULL);
}

TEST_RANKS(requests, priorities_never_reorder_one_key, 2, NULL)
{
    enum { ROUNDS = 6 };
    gkv_tensor urgent = ramp(10, 1), bulk[ROUNDS];
    gkv_request *requests[ROUNDS];
    CHECK_OK(gkv_init(kv, "bulk", ramp(SPANS_SERVERS, 0), "priority=-5"));
    CHECK_OK(gkv_init(kv, "urgent", urgent, "priority=5"));
    for (int i = 0; i < ROUNDS; i++) {
        bulk[i] = ramp(SPANS_SERVERS, (float)i);
        requests[i] = must_submit(kv, OP(GKV_PUSHPULL, .key = "bulk", .in = bulk[i], .out = bulk[i],
                                         .priority = rank ? 10 * i : -10 * i));
    }
    CHECK_OK(gkv_execute(
        kv, OP(GKV_PUSHPULL, .key = "urgent", .in = urgent, .out = urgent, .priority = INT32_MAX),
        1, NULL));
    CHECK_RAMP(urgent, 2);
    for (int i = 0; i < ROUNDS; i++) {
        CHECK_OK(finish(requests[i]));
        CHECK_RAMP(bulk[i], 2 * i);
    }
}

/* Each rank has then begun both keys, and is sending the one that the other has put aside. */
TEST_RANKS(requests, ranks_that_overtake_in_opposite_orders_do_not_deadlock, 2, NULL)
{
    gkv_tensor w[] = {ramp(8 * MIB, 1), ramp(8 * MIB, 2)};
    gkv_request *requests[2];
    for (int turn = 0; turn < 2; turn++) {
        int i = turn ^ rank;
        uint64_t sent_bytes = gkv_bytes_sent(kv);
        requests[i] = must_submit(kv, OP(GKV_ALLREDUCE, .key = GKV_INT_KEY(i), .in = w[i],
                                         .out = w[i], .priority = turn));
        AWAIT(gkv_bytes_sent(kv) > sent_bytes + 64 * KIB);
    }
    for (int i = 0; i < 2; i++) {
        CHECK_OK(finish(requests[i]));
        CHECK_RAMP(w[i], 2 * (i + 1));
    }
}

static void expect_pending(void *other, gkv_request *request UNUSED, gkv_status status)
{
    CHECK_OK(status);
    CHECK_STATUS(gkv_wait(other, 0), GKV_E_PENDING);
}

/* The daemon stands still while both are queued, so the order is the library's choice. */
Test(requests, a_higher_priority_overtakes)
{
    test_daemon daemon = daemon_start(ARGV("--threads", "1"));
    use_daemon(daemon);
    gkv *kv = must_open("timeout=5m");
    gkv_tensor bulk = ramp(16 * MIB, 1), urgent = ramp(10, 1);
    CHECK_OK(gkv_init(kv, "bulk", bulk, NULL));
    CHECK_OK(gkv_init(kv, "urgent", urgent, "priority=1"));

    process_freeze(daemon.process);
    gkv_request *slow = must_submit(kv, OP(GKV_PUSH, .key = "bulk", .in = bulk));
    gkv_request *quick = must_submit(kv, OP(GKV_PUSH, .key = "urgent", .in = urgent));
    CHECK_OK(gkv_on_complete(quick, expect_pending, slow));
    process_thaw(daemon.process);
    CHECK_OK(gkv_close(kv));
    CHECK_OK(finish(quick));
    CHECK_OK(finish(slow));
}

static void *trade_own_key(void *kv)
{
    static atomic_int threads;
    int number = threads++;
    gkv_tensor w = ramp(number % 2 ? 10 : 100003, 0);
    CHECK_OK(gkv_init(kv, GKV_INT_KEY(number), w, NULL));
    for (int step = 0; step < 50; step++) {
        ramp_fill(w, (float)(step + number));
        CHECK_OK(gkv_pushpull(kv, GKV_INT_KEY(number), w, w));
        CHECK_RAMP(w, 2 * (step + number));
    }
    return NULL;
}

TEST_RANKS(requests, threads_share_a_connection, 2, NULL)
{
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        CHECK(pthread_create(&threads[i], NULL, trade_own_key, kv) == 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
}

static void meet_at_barriers(int rank UNUSED, void *arg)
{
    atomic_int *arrivals = arg;
    gkv *kv = must_open(NULL);
    for (int i = 1; i <= 50; i++) {
        ++*arrivals;
        CHECK_OK(gkv_barrier(kv));
        CHECK(*arrivals >= 4 * i);
    }
    CHECK_OK(gkv_close(kv));
}

TEST_BOTH_MODES(requests, nobody_passes_a_barrier_early)
{
    ranks_run(4, meet_at_barriers, scratch_shared(sizeof(atomic_int)));
}
