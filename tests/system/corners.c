/* Corners into which the simulator has run, set up so that they need no luck. */
#include "tests/system/workers.h"

TestSuite(corners, .timeout = 120);

TEST_RANKS(corners, a_held_push_of_an_empty_tensor_counts, 2, NULL)
{
    gkv_tensor empty = GKV_F32(NULL, 0);
    CHECK_OK(gkv_init(kv, "w", empty, NULL));
    for (int round = 0; round < 2 && rank == 0; round++)
        CHECK_OK(gkv_push(kv, "w", empty));
    CHECK_OK(gkv_barrier(kv));
    for (int round = 0; round < 2 && rank == 1; round++)
        CHECK_OK(gkv_push(kv, "w", GKV_NO_TENSOR));
    gkv_request *pull;
    CHECK_OK(gkv_execute(kv, OP(GKV_PULL, .key = "w", .out = empty), 1, &pull));
    CHECK(gkv_request_result(pull, 0)->version == 2);
    gkv_request_free(pull);
}

/* A skipped round leaves 'a' a version behind. Then a batch reaches 'a' but waits for 'b'. */
static void write_half_a_batch(int rank, void *arg UNUSED)
{
    gkv *kv = must_open("job=j");
    gkv_tensor a = ramp(10, 1), b = ramp(10, 1);
    CHECK_OK(gkv_init(kv, "a", a, NULL));
    CHECK_OK(gkv_init(kv, "b", b, NULL));
    gkv_op pushes[] = {{GKV_PUSH, GKV_SKIP, "a", .in = a}, {GKV_PUSH, .key = "b", .in = b}};
    CHECK_OK(gkv_execute(kv, pushes, 2, NULL));
    if (rank == 0) {
        CHECK_OK(gkv_push(kv, "b", b));
        gkv_op sets[] = {{GKV_SET, .key = "a", .in = ramp(10, 7)},
                         {GKV_SET, .key = "b", .in = ramp(10, 7)}};
        CHECK_OK(gkv_execute(kv, sets, 2, NULL));
    } else {
        gkv *impatient = must_open("job=j role=observer stall_warning=100ms");
        gkv_op pulls[] = {{GKV_PULL, .key = "a", .out = a}, {GKV_PULL, .key = "b", .out = b}};
        CHECK_OK(gkv_execute(impatient, OP(GKV_PULL, GKV_NEWER, "a", .out = a), 1, NULL));
        CHECK_STATUS(gkv_execute(impatient, pulls, 2, NULL), GKV_E_DATA);
        CHECK_OK(gkv_close(impatient));

        CHECK_OK(gkv_push(kv, "b", b));
        CHECK_OK(gkv_execute(kv, OP(GKV_PULL, GKV_NEWER, "b", .out = b, .newer_than = 2), 1, NULL));
        CHECK_OK(gkv_execute(kv, pulls, 2, NULL));
        CHECK_RAMP(a, 7);
        CHECK_RAMP(b, 7);
    }
    CHECK_OK(gkv_close(kv));
}

Test(corners, equal_versions_do_not_hide_half_a_batch)
{
    use_servers(1);
    ranks_run(2, write_half_a_batch, NULL);
}

Test(corners, a_failure_on_any_lane_outlasts_a_restart)
{
    static const char *const keys[] = {"a", "b", "c", "d"}; /* each in a job of its name */
    const char *const *flags = ARGV("--threads", "4", "--data-dir", scratch_path("data"));
    test_daemon first = daemon_start(flags);
    use_daemon(first);
    gkv_tensor w = ramp(10, 0);
    for (int i = 0; i < 4; i++) {
        gkv *kv = must_open(scratch_text("job=%s log=off", keys[i]));
        CHECK_OK(gkv_init(kv, keys[i], ramp(10, 1), "optimizer=add"));
        CHECK_OK(gkv_checkpoint(kv, NULL, 0, 0, NULL));
        CHECK_OK(gkv_pushpull(kv, keys[i], ramp(10, 1), w));
        gkv_abort(kv, "it went wrong");
        gkv_close(kv);
    }
    process_stop(first.process);

    use_daemon(daemon_start(flags));
    for (int i = 0; i < 4; i++) {
        gkv *kv = must_open(scratch_text("job=%s log=off", keys[i]));
        CHECK_OK(gkv_pull(kv, keys[i], w));
        CHECK_RAMP(w, 1);
        CHECK_OK(gkv_close(kv));
    }
}

static void broadcast_from_one_who_leaves(int rank, void *arg UNUSED)
{
    gkv *kv = must_open("on_loss=continue");
    gkv_tensor data = ramp(SPANS_SERVERS, 1);
    if (rank > 0) {
        CHECK_STATUS(gkv_broadcast(kv, "news", data, 0), GKV_E_LOST);
        CHECK_NAMES_RANK(gkv_error(), 0);
        ramp_fill(data, 1);
        CHECK_OK(gkv_allreduce(kv, "sum", data, NULL));
        CHECK_RAMP(data, 2);
    }
    CHECK_OK(gkv_close(kv));
}

Test(corners, a_run_that_continues_outlives_a_broadcasts_root)
{
    use_servers(2);
    ranks_run(3, broadcast_from_one_who_leaves, NULL);
}
