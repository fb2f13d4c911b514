/* Ranks and servers that die, freeze, leave or lag. Nobody may hang, and every error names them. */
#include "tests/system/workers.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

TestSuite(losses, .timeout = 120);

#define LARGE (8 * MIB) /* elements: more than the sockets' buffers hold */

/* Longer than any test, so that what is noticed was not noticed by silence. */
#define NO_TIMEOUT "timeout=10m"

static gkv_status trade_until_failure(gkv *kv, gkv_tensor w)
{
    gkv_status status = gkv_init(kv, "w", w, "reduce=max");
    while (status == GKV_OK) {
        status = gkv_pushpull(kv, "w", w, w);
        puts("traded");
    }
    return status;
}

typedef struct mishap {
    const char *options;
    int victim, signal;
    bool mid_push;
} mishap;

static void suffer_or_survive(int rank, void *arg)
{
    const mishap *m = arg;
    gkv *kv = NULL;
    gkv_tensor w = ramp(LARGE, 1);
    gkv_status status = gkv_open(&kv, m->options);
    if (rank != m->victim) {
        CHECK_STATUS(status == GKV_OK ? trade_until_failure(kv, w) : status, GKV_E_LOST);
        CHECK_NAMES_RANK(gkv_error(), m->victim);
        CHECK(!kv || gkv_health(kv) == GKV_E_LOST);
        CHECK(!kv || gkv_close(kv) == GKV_E_LOST);
        return;
    }
    CHECK_OK(status);
    if (m->mid_push) {
        CHECK_OK(gkv_init(kv, "w", w, "reduce=max"));
        uint64_t sent = gkv_bytes_sent(kv);
        gkv_request_free(must_submit(kv, OP(GKV_PUSH, .key = "w", .in = w)));
        AWAIT(gkv_bytes_sent(kv) > sent + 64 * KIB);
    }
    raise(m->signal);
    CHECK_STATUS(trade_until_failure(kv, ramp(LARGE, 1)), GKV_E_LOST);
    CHECK_STATUS(gkv_close(kv), GKV_E_LOST);
}

static void play(mishap m)
{
    process **ranks = ranks_start(3, suffer_or_survive, &m);
    ranks_join((process *[]){ranks[(m.victim + 1) % 3], ranks[(m.victim + 2) % 3], NULL});
    process_thaw(ranks[m.victim]);
    process_expect(ranks[m.victim], m.signal == SIGKILL ? 128 + SIGKILL : 0);
    if (getenv("GRADKV_SERVERS"))
        check_servers_work();
}

TEST_BOTH_MODES(losses, a_rank_killed_mid_push_is_named_at_once)
{
    play((mishap){NO_TIMEOUT, 2, SIGKILL, .mid_push = true});
    play((mishap){NO_TIMEOUT, 0, SIGKILL, .mid_push = true});
}

TEST_BOTH_MODES(losses, a_rank_killed_before_its_first_call_is_named_at_once)
{
    play((mishap){NO_TIMEOUT, 1, SIGKILL});
    play((mishap){NO_TIMEOUT, 0, SIGKILL});
}

TEST_BOTH_MODES(losses, a_rank_frozen_mid_push_is_named_and_later_refused)
{
    play((mishap){"timeout=2s", 2, SIGSTOP, .mid_push = true});
}

TEST_BOTH_MODES(losses, a_rank_frozen_before_its_first_call_is_named_and_later_refused)
{
    play((mishap){"timeout=2s", 0, SIGSTOP});
}

static void lose_a_server(int rank UNUSED, void *address)
{
    gkv *kv = must_open(NULL);
    CHECK_STATUS(trade_until_failure(kv, ramp(SPANS_SERVERS, 1)), GKV_E_LOST);
    CHECK_CONTAINS(gkv_error(), address);
    CHECK_STATUS(gkv_close(kv), GKV_E_LOST);
}

static void strike_server(int index, void (*strike)(process *))
{
    test_daemon victim = use_servers(2)[index];
    process **ranks = ranks_start(2, lose_a_server, (void *)victim.address);
    process_await_line(ranks[0], "traded");
    strike(victim.process);
    ranks_join(ranks);
}

Test(losses, a_killed_server_is_named_at_once)
{
    setenv("GRADKV_TIMEOUT", "10m", 1);
    strike_server(0, process_kill);
    strike_server(1, process_kill);
    strike_server(1, process_stop);
}

Test(losses, a_frozen_server_is_named)
{
    setenv("GRADKV_TIMEOUT", "2s", 1);
    strike_server(1, process_freeze);
}

static void leave_early(int rank, void *arg UNUSED)
{
    gkv *kv = must_open(NO_TIMEOUT);
    gkv_tensor w = ramp(1000, 1);
    if (rank == 1) {
        CHECK_OK(gkv_init(kv, "w", w, "reduce=max"));
        CHECK_OK(gkv_pushpull(kv, "w", w, w));
    } else {
        CHECK_STATUS(trade_until_failure(kv, w), GKV_E_LOST);
        CHECK_NAMES_RANK(gkv_error(), 1);
    }
    gkv_close(kv);
}

TEST_BOTH_MODES(losses, a_rank_that_closes_too_early_is_named)
{
    ranks_run(3, leave_early, NULL);
}

static void give_up(int rank, void *arg UNUSED)
{
    gkv *kv = must_open(NO_TIMEOUT);
    gkv_status status = gkv_init(kv, "ready", ramp(1, 1), NULL); /* the abort may overtake it */
    if (rank == 1) {
        CHECK_OK(status);
        CHECK_OK(gkv_abort(kv, "the loss is NaN"));
    } else {
        CHECK_STATUS(status == GKV_OK ? trade_until_failure(kv, ramp(1000, 1)) : status,
                     GKV_E_ABORTED);
        CHECK_CONTAINS(gkv_error(), "the loss is NaN");
        CHECK_NAMES_RANK(gkv_error(), 1);
    }
    CHECK_STATUS(gkv_close(kv), GKV_E_ABORTED);
}

TEST_BOTH_MODES(losses, an_abort_reaches_everyone_with_its_reason)
{
    ranks_run(2, give_up, NULL);
}

static void lag(int rank, void *released)
{
    gkv *kv = must_open("timeout=1500ms stall_warning=3s");
    gkv_tensor w = ramp(SPANS_SERVERS, 1);
    CHECK_OK(gkv_init(kv, "fc1", w, NULL));
    if (rank == 2)
        AWAIT(*(volatile bool *)released);
    CHECK_OK(gkv_pushpull(kv, "fc1", w, w));
    CHECK_RAMP(w, 3);
    CHECK_OK(gkv_close(kv));
}

TEST_BOTH_MODES(losses, a_late_rank_outlives_the_timeout_and_is_warned_of)
{
    bool *released = scratch_shared(sizeof *released);
    process **ranks = ranks_start(3, lag, released);
    CHECK_NAMES_RANK(process_await_line(ranks[0], "'fc1'"), 2);
    CHECK_NAMES_RANK(process_await_line(ranks[1], "'fc1'"), 2);
    *released = true;
    ranks_join(ranks);
}

static void stall(int rank, void *arg UNUSED)
{
    gkv *kv = must_open("stall_timeout=2s");
    gkv_tensor w = ramp(1000, 1);
    CHECK_OK(gkv_init(kv, "fc1", w, NULL));
    if (rank == 1) {
        AWAIT(gkv_health(kv) != GKV_OK);
    } else {
        CHECK_STATUS(gkv_pushpull(kv, "fc1", w, w), GKV_E_TIMEOUT);
        CHECK_CONTAINS(gkv_error(), "'fc1'");
        CHECK_NAMES_RANK(gkv_error(), 1);
    }
    CHECK(gkv_close(kv) != GKV_OK);
}

TEST_BOTH_MODES(losses, stall_timeout_ends_the_wait)
{
    ranks_run(2, stall, NULL);
}
