/* How ranks and servers find each other, and what happens when they disagree. */
#include "tests/system/forwarder.h"
#include "tests/system/workers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

TestSuite(gathering, .timeout = 120);

static void sum_once(int rank, void *options)
{
    puts("opening");
    gkv *kv = must_open(options);
    gkv_tensor w = ramp(SPANS_SERVERS, 1);
    CHECK(gkv_rank(kv) == rank);
    CHECK(strcmp(gkv_mode(kv), getenv("GRADKV_SERVERS") ? "ps" : "allreduce") == 0);
    CHECK_OK(gkv_init(kv, "w", w, NULL));
    CHECK_OK(gkv_pushpull(kv, "w", w, w));
    CHECK_RAMP(w, gkv_size(kv));
    CHECK_OK(gkv_close(kv));
}

Test(gathering, workers_may_start_before_their_servers)
{
    const char *first = socket_reserve_address(), *second = socket_reserve_address();
    use_addresses(scratch_text("%s,%s", first, second));
    process **ranks = ranks_start(2, sum_once, NULL);
    process_await_line(ranks[0], "opening");
    process_await_line(ranks[1], "opening");
    daemon_start(ARGV("--listen", second));
    daemon_start(ARGV("--listen", first));
    ranks_join(ranks);
}

TEST_BOTH_MODES(gathering, rank_zero_may_start_last)
{
    process *ranks[4] = {0};
    for (int rank = 2; rank >= 0; rank--) {
        ranks[rank] = rank_start(rank, 3, sum_once, NULL);
        process_await_line(ranks[rank], "opening");
    }
    ranks_join(ranks);
}

Test(gathering, a_server_that_never_starts_is_named)
{
    const char *present = daemon_start(NULL).address, *absent = socket_reserve_address();
    gkv *kv;
    CHECK_STATUS(gkv_open(&kv, scratch_text("servers=%s,%s connect_timeout=2s", present, absent)),
                 GKV_E_TIMEOUT);
    CHECK_CONTAINS(gkv_error(), absent);
}

static void miss_a_rank(int rank UNUSED, void *missing)
{
    gkv *kv;
    CHECK_STATUS(gkv_open(&kv, "connect_timeout=2s"), GKV_E_TIMEOUT);
    CHECK_NAMES_RANK(gkv_error(), *(int *)missing);
}

TEST_BOTH_MODES(gathering, a_rank_that_never_starts_is_named)
{
    int missing = 2;
    ranks_join((process *[]){rank_start(0, 3, miss_a_rank, &missing),
                             rank_start(1, 3, miss_a_rank, &missing), NULL});
}

TEST_BOTH_MODES(gathering, a_rank_zero_that_never_starts_is_named)
{
    ranks_join((process *[]){rank_start(1, 2, miss_a_rank, &(int){0}), NULL});
}

/* Two processes that differ, each with what the error must show of its side. */
typedef struct quarrel {
    const char *options[2];
    const char *shown[2];
    size_t len[2];
    gkv_dtype dtype[2];
} quarrel;

static void check_shows_both_sides(const quarrel *q)
{
    CHECK_CONTAINS(gkv_error(), q->shown[0]);
    CHECK_CONTAINS(gkv_error(), q->shown[1]);
}

static void open_differently(int rank, void *arg)
{
    const quarrel *q = arg;
    gkv *kv;
    CHECK_STATUS(gkv_open(&kv, scratch_text("connect_timeout=30s %s", q->options[rank])),
                 GKV_E_MISMATCH);
    check_shows_both_sides(q);
}

TEST_BOTH_MODES(gathering, ranks_that_disagree_on_the_size_are_both_told)
{
    ranks_run(2, open_differently, &(quarrel){{"size=77", "size=88"}, {"77", "88"}});
}

Test(gathering, two_that_claim_one_rank_are_both_told)
{
    use_servers(2);
    ranks_run(2, open_differently,
              &(quarrel){{"rank=1 name=first-claim", "rank=1 name=second-claim"},
                         {"first-claim", "second-claim"}});
    check_servers_work();
}

Test(gathering, ranks_with_different_servers_are_both_told)
{
    const test_daemon *d = use_servers(3);
    quarrel q = {.shown = {d[1].address, d[2].address}};
    for (int rank = 0; rank < 2; rank++)
        q.options[rank] = scratch_text("servers=%s,%s", d[0].address, q.shown[rank]);
    ranks_run(2, open_differently, &q);
    check_servers_work();
}

static void declare_differently(int rank, void *arg)
{
    const quarrel *q = arg;
    gkv *kv = must_open("job=quarrel if_exists=replace");
    gkv_tensor value = ramp(q->len[rank], (float)rank + 1);
    value.dtype = q->dtype[rank] ? q->dtype[rank] : value.dtype;
    gkv_status status = gkv_init(kv, "fc1", value, q->options[rank]);
    if (rank == 0 && status == GKV_OK)
        status = gkv_barrier(kv);
    CHECK_STATUS(status, GKV_E_MISMATCH);
    CHECK_CONTAINS(gkv_error(), "'fc1'");
    check_shows_both_sides(q);
    CHECK_STATUS(gkv_close(kv), GKV_E_MISMATCH);
}

TEST_BOTH_MODES(gathering, ranks_that_declare_a_key_differently_are_both_told)
{
    static quarrel quarrels[] = {
        {.len = {600, 700}, .shown = {"600", "700"}},
        {.len = {600, SPANS_SERVERS}, .shown = {"600", "1000003"}},
        {.len = {600, 600}, .dtype = {GKV_DTYPE_F32, GKV_DTYPE_I32}, .shown = {"f32", "i32"}},
        {{"shape=20x30", "shape=30x20"}, {"[20,30]", "[30,20]"}, {600, 600}},
        {{"reduce=min", "reduce=max"}, {"min", "max"}, {600, 600}},
        {{"optimizer=sgd lr=0.25", "optimizer=sgd lr=0.75"}, {"0.25", "0.75"}, {600, 600}},
    };
    for (size_t i = 0; i < COUNT_OF(quarrels); i++) {
        ranks_run(2, declare_differently, &quarrels[i]);
        if (!getenv("GRADKV_SERVERS"))
            continue;
        gkv *kv = must_open("job=quarrel role=observer");
        gkv_tensor stored = ramp(600, 0);
        CHECK_OK(gkv_pull(kv, "fc1", stored));
        CHECK_RAMP(stored, 1);
        CHECK_OK(gkv_close(kv));
    }
}

Test(gathering, a_server_is_the_same_under_any_address)
{
    const test_daemon *d = use_servers(2);
    char *by_name = scratch_text("servers=localhost:%d,localhost:%d", d[0].port, d[1].port);
    char *forwarded =
        scratch_text("servers=127.0.0.1:%d,127.0.0.1:%d", forwarder_start(d[0].port, NULL),
                     forwarder_start(d[1].port, NULL));
    ranks_join((process *[]){rank_start(0, 3, sum_once, forwarded),
                             rank_start(1, 3, sum_once, by_name), rank_start(2, 3, sum_once, NULL),
                             NULL});
}

Test(gathering, both_modes_work_over_ipv6)
{
    if (access("/proc/net/if_inet6", R_OK) != 0 ||
        !strstr(scratch_read("/proc/net/if_inet6", NULL), "00000000000000000000000000000001"))
        cr_skip_test("this machine has no ::1");
    ranks_run(3, sum_once, scratch_text("root=[::1]:%d", socket_reserve_port()));

    test_daemon daemon = daemon_start(ARGV("--listen", "[::1]:0"));
    CHECK_CONTAINS(daemon.address, "[::1]:");
    use_daemon(daemon);
    ranks_run(3, sum_once, NULL);
}
