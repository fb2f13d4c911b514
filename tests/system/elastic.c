/* on_loss=continue: workers die, freeze, leave and arrive, and the others go on. */
#include "tests/system/workers.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void elastic_job(void)
{
    use_servers(2);
    setenv("GRADKV_JOB", "elastic", 1);
    setenv("GRADKV_ON_LOSS", "continue", 1);
    setenv("GRADKV_TIMEOUT", "10m", 1); /* so that what is noticed was not noticed by silence */
}

TestSuite(elastic, .init = elastic_job, .timeout = 120);

#define LARGE (3 * MIB) /* elements: more than the sockets' buffers hold */

static void use_durable_servers(void)
{
    test_daemon first = daemon_start(ARGV("--threads", "2", "--data-dir", scratch_path("0")));
    test_daemon second = daemon_start(ARGV("--threads", "1", "--data-dir", scratch_path("1")));
    use_addresses(scratch_text("%s,%s", first.address, second.address));
}

static bool status_says(const char *text)
{
    return strstr(RUN(GRADKV, "status")->out, text) != NULL;
}

/* Every rank adds the same ramp to "w", so the round shows how many took part. */
static void check_round(gkv *kv, gkv_tensor w, int total)
{
    ramp_fill(w, 1);
    CHECK_OK(gkv_pushpull(kv, "w", w, w));
    CHECK_RAMP(w, total);
}

static gkv_tensor declare(gkv *kv, size_t len)
{
    gkv_tensor w = ramp(len, 0);
    CHECK_OK(gkv_init(kv, "w", w, "optimizer=add reduce=sum"));
    return w;
}

/* ---- Losing ---- */

typedef struct mishap {
    int victim, signal;
    bool mid_push;
} mishap;

static void suffer(gkv *kv, const mishap *m)
{
    gkv_tensor w = ramp(LARGE, 1);
    if (m->mid_push) {
        declare(kv, LARGE);
        uint64_t sent = gkv_bytes_sent(kv);
        gkv_request_free(must_submit(kv, OP(GKV_PUSH, .key = "w", .in = w)));
        AWAIT(gkv_bytes_sent(kv) > sent + MIB);
    }
    raise(m->signal);
    CHECK_STATUS(gkv_barrier(kv), GKV_E_LOST);
    CHECK_STATUS(gkv_close(kv), GKV_E_LOST);
}

static void suffer_or_go_on(int rank, void *arg)
{
    const mishap *m = arg;
    gkv *kv = must_open("if_exists=replace");
    if (rank == m->victim) {
        suffer(kv, m);
        return;
    }
    gkv_tensor w = declare(kv, LARGE), largest = ramp(LARGE, 1), unit = ramp(LARGE, 1);
    CHECK_OK(gkv_pushpull(kv, "w", unit, w));
    /* The victim counts once or not at all, in the same way for both survivors. */
    const float *got = w.data, *one = unit.data;
    for (size_t i = 0; i < LARGE; i++)
        CHECK(got[i] == 2 * one[i] || (m->mid_push && got[i] == 3 * one[i]));
    memcpy(largest.data, w.data, LARGE * sizeof(float));
    CHECK_OK(gkv_allreduce(kv, "largest", largest, "reduce=max"));
    CHECK(memcmp(largest.data, w.data, LARGE * sizeof(float)) == 0);

    CHECK_OK(gkv_regroup(kv));
    CHECK(gkv_size(kv) == 2 && gkv_rank(kv) == rank - (rank > m->victim));
    CHECK_OK(gkv_pushpull(kv, "w", unit, w));
    for (size_t i = 0; i < LARGE; i++)
        CHECK(got[i] == ((float *)largest.data)[i] + 2 * one[i]);
    CHECK_OK(gkv_close(kv));
}

static void play(mishap m)
{
    process **ranks = ranks_start(3, suffer_or_go_on, &m);
    process *survivors[] = {ranks[(m.victim + 1) % 3], ranks[(m.victim + 2) % 3], NULL};
    ranks_join(survivors);
    CHECK_CONTAINS(survivors[0]->err, scratch_text("going on without rank %d", m.victim));
    process_thaw(ranks[m.victim]);
    process_expect(ranks[m.victim], m.signal == SIGKILL ? 128 + SIGKILL : 0);
}

Test(elastic, the_others_go_on_without_a_rank_killed_mid_push)
{
    play((mishap){2, SIGKILL, .mid_push = true});
    play((mishap){0, SIGKILL, .mid_push = true});
}

Test(elastic, the_others_go_on_without_a_rank_killed_before_its_first_call)
{
    play((mishap){1, SIGKILL});
    play((mishap){0, SIGKILL});
}

Test(elastic, a_frozen_rank_is_left_behind_and_later_refused)
{
    setenv("GRADKV_TIMEOUT", "2s", 1);
    play((mishap){1, SIGSTOP, .mid_push = true});
}

/* With "w" at 2, rank 1 pushes 10 to the next round and dies. Rank 0 returns when every shard has
 * that push, but maybe before any knows of the loss. */
static gkv *lose_a_rank_that_is_ahead(int rank, gkv_tensor *w)
{
    gkv *kv = must_open(NULL);
    *w = declare(kv, SPANS_SERVERS);
    check_round(kv, *w, 2);
    if (rank == 1)
        gkv_request_free(must_submit(kv, OP(GKV_PUSH, .key = "w", .in = ramp(w->len, 10))));
    CHECK_OK(gkv_barrier(kv));
    if (rank == 1)
        raise(SIGKILL);
    return kv;
}

static void outlive_rank_1(void (*body)(int rank, void *arg))
{
    process **ranks = ranks_start(2, body, NULL);
    process_expect(ranks[1], 128 + SIGKILL);
    process_expect(ranks[0], 0);
}

static void push_after_the_loss(int rank, void *arg UNUSED)
{
    gkv_tensor w;
    gkv *kv = lose_a_rank_that_is_ahead(rank, &w);
    CHECK_OK(gkv_barrier(kv)); /* which each shard passes only when it knows of the loss */
    check_round(kv, w, 2 + 10 + 1);
    CHECK_OK(gkv_close(kv));
}

Test(elastic, a_lost_ranks_early_push_counts_with_the_survivors_next)
{
    outlive_rank_1(push_after_the_loss);
}

static void regroup_after_the_loss(int rank, void *arg UNUSED)
{
    gkv_tensor w;
    gkv *kv = lose_a_rank_that_is_ahead(rank, &w);
    CHECK_OK(gkv_barrier(kv));
    CHECK_OK(gkv_regroup(kv));
    check_round(kv, w, 2 + 1);
    CHECK_OK(gkv_close(kv));
}

Test(elastic, regroup_drops_a_round_that_only_a_lost_rank_has_pushed)
{
    outlive_rank_1(regroup_after_the_loss);
}

static void regroup_during_the_loss(int rank, void *arg UNUSED)
{
    gkv_tensor w;
    gkv *kv = lose_a_rank_that_is_ahead(rank, &w);
    CHECK_OK(gkv_regroup(kv));
    gkv_tensor unit = ramp(w.len, 1);
    CHECK_OK(gkv_pushpull(kv, "w", unit, w));
    const float *got = w.data, *one = unit.data;
    for (size_t i = 0; i < w.len; i++)
        CHECK(got[i] == (2 + 1) * one[i] || got[i] == (2 + 10 + 1) * one[i]);
    CHECK_OK(gkv_close(kv));
}

Test(elastic, an_early_push_counts_at_most_once_if_regroup_races_with_the_loss)
{
    outlive_rank_1(regroup_during_the_loss);
}

static void finish_a_round_alone_and_die(int rank, void *arg UNUSED)
{
    gkv *kv = must_open(NULL);
    gkv_tensor w = declare(kv, SPANS_SERVERS);
    if (rank == 1) {
        check_round(kv, w, 1);
        raise(SIGKILL);
    }
    CHECK_OK(gkv_regroup(kv));
    check_round(kv, w, 1 + 1);
    CHECK_OK(gkv_close(kv));
}

Test(elastic, regroup_keeps_a_round_that_a_rank_finished_alone_before_it_was_lost)
{
    outlive_rank_1(finish_a_round_alone_and_die);
}

static void wait_for_rank_1(int rank, void *arg UNUSED)
{
    gkv *kv = must_open(NULL);
    gkv_tensor w = declare(kv, SPANS_SERVERS);
    if (rank == 1) {
        puts("idle");
        AWAIT(gkv_health(kv) != GKV_OK);
        CHECK_STATUS(gkv_close(kv), GKV_E_LOST);
        CHECK_CONTAINS(gkv_error(), "evicted rank 1");
        return;
    }
    check_round(kv, w, 2);
    CHECK_OK(gkv_close(kv));
}

Test(elastic, an_eviction_frees_the_others)
{
    process **ranks = ranks_start(3, wait_for_rank_1, NULL);
    process_await_line(ranks[1], "idle");
    RUN_OK(GRADKV, "evict", "--force", "1");
    ranks_join(ranks);
    CHECK_CONTAINS(ranks[0]->err, "evicted rank 1");
}

static void abandon_or_go_on(int rank, void *arg UNUSED)
{
    gkv *kv = must_open(NULL);
    gkv_tensor w = declare(kv, SPANS_SERVERS);
    if (rank == 0)
        CHECK_OK(gkv_abandon(kv, "my disk is full"));
    else
        check_round(kv, w, 2);
    CHECK_STATUS(gkv_close(kv), rank == 0 ? GKV_E_ABORTED : GKV_OK);
}

Test(elastic, a_rank_that_gives_up_says_why_and_goes_alone)
{
    process **ranks = ranks_start(3, abandon_or_go_on, NULL);
    ranks_join(ranks);
    CHECK_CONTAINS(ranks[1]->err, "my disk is full");
}

static void *die_while_sending(void *kv)
{
    AWAIT(gkv_bytes_sent(kv) > MIB);
    raise(SIGKILL);
    return NULL;
}

static void gather_or_die(int rank, void *arg UNUSED)
{
    gkv *kv = must_open(NULL);
    gkv_tensor own = ramp(rank == 0 ? LARGE : 10, (float)rank + 1);
    gkv_list *parts;
    pthread_t killer;
    if (rank == 0)
        CHECK(pthread_create(&killer, NULL, die_while_sending, kv) == 0);
    CHECK_OK(gkv_allgather(kv, "parts", own, &parts));
    if (rank == 0)
        pthread_join(killer, NULL);
    const gkv_tensor *lost = gkv_list_tensor(parts, 0);
    CHECK(lost->len == 0 || lost->len == LARGE);
    CHECK_RAMP(*lost, 1);
    CHECK_RAMP(*gkv_list_tensor(parts, 1), 2);
    CHECK_RAMP(*gkv_list_tensor(parts, 2), 3);
    gkv_list_free(parts);
    CHECK_OK(gkv_close(kv));
}

Test(elastic, a_gather_outlives_a_rank_that_dies_in_it)
{
    process **ranks = ranks_start(3, gather_or_die, NULL);
    ranks_join(ranks + 1);
    process_expect(ranks[0], 128 + SIGKILL);
}

/* ---- Leaving and arriving ---- */

static void stay_or_leave(int rank, void *arg UNUSED)
{
    gkv *kv = must_open("min_workers=2");
    gkv_tensor w = declare(kv, SPANS_SERVERS);
    check_round(kv, w, 2);
    if (rank == 1) {
        check_round(kv, w, 3);
        CHECK_OK(gkv_regroup(kv));
        CHECK(gkv_rank(kv) == 0 && gkv_size(kv) == 2);
        check_round(kv, w, 5);
    }
    CHECK_OK(gkv_close(kv));
}

static void arrive(int rank UNUSED, void *arg UNUSED)
{
    gkv *kv = must_open("min_workers=2 rank=auto");
    CHECK(gkv_rank(kv) == 1 && gkv_size(kv) == 2 && gkv_resumed(kv));
    gkv_tensor w = declare(kv, SPANS_SERVERS);
    CHECK_RAMP(w, 3);
    check_round(kv, w, 5);
    CHECK_OK(gkv_close(kv));
}

Test(elastic, regroup_waits_for_min_workers_and_the_newcomer_gets_the_weights)
{
    process **ranks = ranks_start(2, stay_or_leave, NULL);
    process_expect(ranks[0], 0);
    AWAIT(status_says("min_workers=2, and there is only 1"));
    ranks_join((process *[]){ranks[1], rank_start(0, 1, arrive, NULL), NULL});
    cr_assert_null(strstr(ranks[1]->err, "warn"), "leaving is no cause for: %s", ranks[1]->err);
}

static void check_rewind(gkv *kv, gkv_tensor w)
{
    gkv_list *saved;
    CHECK_OK(gkv_restore(kv, &saved));
    CHECK(saved && gkv_list_tensor(saved, 0)->len == 5);
    gkv_list_free(saved);
    check_round(kv, w, 3);
    CHECK_OK(gkv_close(kv));
}

static void found_and_rewind(int rank UNUSED, void *arg UNUSED)
{
    gkv *kv = must_open(NULL);
    gkv_tensor w = declare(kv, SPANS_SERVERS);
    check_round(kv, w, 1);
    CHECK_OK(gkv_checkpoint(kv, "saved", 5, 0, NULL));
    check_round(kv, w, 2);
    puts("founded");
    while (gkv_size(kv) == 1)
        CHECK_OK(gkv_regroup(kv));
    check_round(kv, w, 4);
    check_rewind(kv, w);
}

static void arrive_and_rewind(int rank UNUSED, void *restores_first)
{
    gkv *kv = must_open("rank=auto");
    gkv_list *saved = NULL;
    if (restores_first)
        CHECK_OK(gkv_restore(kv, &saved));
    CHECK(!restores_first || memcmp(gkv_list_tensor(saved, 0)->data, "saved", 5) == 0);
    gkv_list_free(saved);
    gkv_tensor w = declare(kv, SPANS_SERVERS);
    CHECK_RAMP(w, 2);
    check_round(kv, w, 4);
    check_rewind(kv, w);
}

Test(elastic, a_newcomers_restore_involves_nobody_until_it_has_met_the_others)
{
    use_durable_servers();
    for (int restores_first = 0; restores_first < 2; restores_first++) {
        setenv("GRADKV_JOB", scratch_text("job-%d", restores_first), 1);
        process *founder = rank_start(0, 1, found_and_rewind, NULL);
        process_await_line(founder, "founded");
        process *newcomer = rank_start(0, 1, arrive_and_rewind, restores_first ? "yes" : NULL);
        ranks_join((process *[]){founder, newcomer, NULL});
    }
}

static void take_any_rank(int rank UNUSED, void *options)
{
    unsetenv("GRADKV_SIZE");
    gkv *kv = must_open(options);
    int32_t seen = 1 << gkv_rank(kv);
    CHECK_OK(gkv_allreduce(kv, "seen", GKV_I32(&seen, 1), NULL));
    CHECK(gkv_size(kv) == 3 && seen == 7);
    CHECK_OK(gkv_close(kv));
}

Test(elastic, rank_auto_gives_out_each_number_once)
{
    ranks_run(3, take_any_rank, "rank=auto min_workers=3");
    ranks_run(3, take_any_rank, "rank=auto size=3 on_loss=fail");
}

/* Each round is checked against the one before, however many took part in it. */
static void train_until_told(int rank UNUSED, void *stop)
{
    gkv *kv = must_open(NULL);
    gkv_tensor w = declare(kv, SPANS_SERVERS);
    for (int total = 1; !*(volatile bool *)stop; total++) {
        check_round(kv, w, total);
        puts("training");
        CHECK_OK(gkv_regroup(kv));
    }
    CHECK_OK(gkv_close(kv));
}

static void bring_other_terms(int rank UNUSED, void *arg UNUSED)
{
    gkv *kv;
    CHECK_STATUS(gkv_open(&kv, "rank=auto deterministic=true"), GKV_E_MISMATCH);
    CHECK_CONTAINS(gkv_error(), "deterministic=true, but its live run has deterministic=false");
}

static void bring_another_model(int rank, void *arg UNUSED)
{
    gkv *kv = must_open("rank=auto");
    gkv_tensor w = ramp(rank == 0 ? SPANS_SERVERS : 10, 1);
    CHECK_STATUS(gkv_init(kv, "w", w, rank == 0 ? "optimizer=sgd" : "optimizer=add reduce=sum"),
                 GKV_E_MISMATCH);
    CHECK_CONTAINS(gkv_error(), "'w'");
    gkv_close(kv);
}

Test(elastic, a_newcomer_that_does_not_fit_costs_only_itself)
{
    bool *stop = scratch_shared(sizeof *stop);
    process *member = rank_start(0, 1, train_until_told, stop);
    process_await_line(member, "training");
    ranks_run(1, bring_other_terms, NULL);
    ranks_run(2, bring_another_model, NULL);
    *stop = true;
    process_expect(member, 0);
}

/* ---- Churn ---- */

typedef struct churn {
    _Atomic int steps;
    _Atomic bool stop;
} churn;

/* The part of a rank that is lost meanwhile is empty, and never half there. */
static void check_gather(gkv *kv, gkv_tensor own)
{
    gkv_list *parts;
    CHECK_OK(gkv_allgather(kv, "parts", own, &parts));
    for (int rank = 0; rank < gkv_size(kv); rank++) {
        const gkv_tensor *part = gkv_list_tensor(parts, (size_t)rank);
        CHECK(part->len == own.len || (part->len == 0 && rank != gkv_rank(kv)));
        CHECK_RAMP(*part, 1);
    }
    gkv_list_free(parts);
}

static void check_checkpoint(gkv *kv, int rounds)
{
    CHECK_OK(gkv_checkpoint(kv, &rounds, sizeof rounds, 0, NULL));
    gkv_list *saved;
    CHECK_OK(gkv_restore(kv, &saved));
    CHECK(saved && *(int *)gkv_list_tensor(saved, 0)->data == rounds);
    gkv_list_free(saved);
}

/* The mean of equal pushes is the same whoever takes part, so every element counts the rounds. */
static void count_rounds(int rank UNUSED, void *arg)
{
    churn *c = arg;
    gkv *kv = must_open("rank=auto size=1 timeout=2s");
    gkv_tensor w = ramp(200001, 0), unit = ramp(w.len, 1);
    CHECK_OK(gkv_init(kv, "w", w, "optimizer=add reduce=mean"));
    for (int rounds = (int)*(float *)w.data; !c->stop;) {
        CHECK_RAMP(w, rounds);
        CHECK_OK(gkv_pushpull(kv, "w", unit, w));
        c->steps = ++rounds;
        puts("training");
        if (rounds % 3 == 0)
            check_gather(kv, unit);
        if (rounds % 3 == 1)
            check_checkpoint(kv, rounds);
        CHECK_OK(gkv_regroup(kv));
    }
    CHECK_OK(gkv_close(kv));
}

static void check_last_checkpoint(int rank UNUSED, void *arg)
{
    const churn *c = arg;
    gkv *kv = must_open(NULL);
    gkv_list *saved;
    CHECK_OK(gkv_restore(kv, &saved));
    int rounds = *(int *)gkv_list_tensor(saved, 0)->data;
    gkv_list_free(saved);
    CHECK(rounds > c->steps - 3);
    gkv_tensor w = ramp(200001, 0);
    CHECK_OK(gkv_pull(kv, "w", w));
    CHECK_RAMP(w, rounds);
    CHECK_OK(gkv_close(kv));
}

Test(elastic, no_round_is_lost_or_doubled_while_workers_are_killed_and_replaced)
{
    use_durable_servers();
    churn *c = scratch_shared(sizeof *c);
    process *workers[5] = {0};
    for (int i = 0; i < 4; i++)
        process_await_line(workers[i] = rank_start(0, 1, count_rounds, c), "training");
    unsigned short random[3] = {1, 2, 3};
    for (int turn = 0; turn < (UNDER_ASAN ? 8 : 24); turn++) {
        /* The oldest is rank 0, which works for all. Its replacement may be halfway in. */
        process **oldest = &workers[turn % 4];
        process_await_line(workers[(turn + 1) % 4], "training");
        for (int kill = 0; kill < 2; kill++) {
            usleep((useconds_t)(erand48(random) * 20000));
            process_kill(*oldest);
            *oldest = rank_start(0, 1, count_rounds, c);
        }
    }
    for (int i = 0; i < 4; i++)
        process_await_line(workers[i], "training");
    c->stop = true;
    ranks_join(workers);
    ranks_run(1, check_last_checkpoint, c);
}
