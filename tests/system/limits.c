/* Limits: huge tensors, long runs, and running out of memory or descriptors. */
#include "tests/system/workers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

TestSuite(limits, .timeout = 300);

#define PAST_INT32 ((UINT64_C(1) << 31) + 4)
#define PAST_UINT32 ((UINT64_C(1) << 32) + 4)

/* Zeros that take no memory until they are written. */
static gkv_tensor huge_zeros(uint64_t len)
{
    void *data =
        mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(data != MAP_FAILED);
    madvise(data, len, MADV_HUGEPAGE);
    return GKV_U8(data, len);
}

static uint64_t available_bytes(void)
{
    const char *line = strstr(scratch_read("/proc/meminfo", NULL), "MemAvailable:");
    return line ? strtoull(strchr(line, ' '), NULL, 10) * KIB : 0;
}

/* Past 2^32 is past 2^31 too. Each word holds its own offset, so no piece can stand in for another.
 */
Test(limits, a_tensor_past_four_gibibytes_is_exact)
{
    if (UNDER_ASAN || available_bytes() < 15 * GIB)
        cr_skip_test("it needs 15 GiB of memory and no sanitizer");
    use_daemon(daemon_start(ARGV("--max-memory", "16G")));
    gkv *kv = must_open("timeout=2m");
    gkv_tensor huge = huge_zeros(PAST_UINT32);
    CHECK_OK(gkv_execute(kv, OP(GKV_INIT, .key = "huge", .in = huge), 1, NULL));

    uint32_t *words = huge.data;
    for (size_t i = 0; i < PAST_UINT32 / sizeof *words; i++)
        words[i] = (uint32_t)i + 1;
    CHECK_OK(gkv_push(kv, "huge", huge));
    memset(words, 0, PAST_UINT32);
    CHECK_OK(gkv_pull(kv, "huge", huge));
    for (size_t i = 0; i < PAST_UINT32 / sizeof *words; i++)
        CHECK_THAT(words[i] == (uint32_t)i + 1, "byte %zu is wrong", i * sizeof *words);
    CHECK_OK(gkv_close(kv));
}

Test(limits, a_key_over_the_memory_limit_is_refused_and_costs_nothing)
{
    use_daemon(daemon_start(ARGV("--threads", "2", "--max-memory", "64M")));
    gkv *kv = must_open(NULL);
    const uint64_t lens[] = {PAST_INT32, PAST_UINT32, 65 * MIB};
    for (size_t i = 0; i < COUNT_OF(lens); i++) {
        CHECK_STATUS(gkv_init(kv, "huge", huge_zeros(lens[i]), NULL), GKV_E_MEMORY);
        CHECK_CONTAINS(gkv_error(), "'huge'");
        CHECK_CONTAINS(gkv_error(), "64 MiB");
    }

    gkv_tensor w = ramp(5 * MIB, 1); /* 20 MiB, and as much again for a round */
    CHECK_OK(gkv_init(kv, "huge", w, NULL));
    CHECK_OK(gkv_pushpull(kv, "huge", w, w));
    CHECK_RAMP(w, 1);
    CHECK_OK(gkv_close(kv));
}

Test(limits, deleted_keys_and_finished_jobs_give_their_memory_back)
{
    use_daemon(daemon_start(ARGV("--threads", "2", "--max-memory", "64M")));
    gkv_tensor w = ramp(3 * MIB, 1);
    for (int job = 0; job < 8; job++) {
        gkv *kv = must_open(NULL);
        CHECK_OK(gkv_init(kv, "first", w, NULL));
        CHECK_OK(gkv_delete(kv, "first"));
        CHECK_STATUS(gkv_pull(kv, "first", w), GKV_E_NOT_FOUND);
        CHECK_OK(gkv_init(kv, "second", w, NULL));
        CHECK_OK(gkv_close(kv));
    }
}

#define CHECK_REFUSED(call, limit)                                                                 \
    do {                                                                                           \
        CHECK_STATUS(call, GKV_E_INVALID);                                                         \
        CHECK_CONTAINS(gkv_error(), limit);                                                        \
    } while (0)

Test(limits, one_past_each_is_refused_with_the_number)
{
    use_servers(1);
    gkv *kv;
    CHECK_REFUSED(gkv_open(&kv, scratch_text("job=%s", scratch_repeat("j", 256))), "255");
    CHECK_REFUSED(gkv_open(&kv, scratch_text("servers=%s", scratch_repeat("127.0.0.1:1,", 4097))),
                  "4096");
    CHECK_REFUSED(gkv_open(&kv, "size=4097"), "4096");
    CHECK_REFUSED(gkv_open(&kv, "keep_checkpoints=4097"), "4096");
    CHECK_CONTAINS(RUN(GRADKVD, "--check", "--threads=257")->err, "256");

    kv = must_open(scratch_text("job=%s", scratch_repeat("j", 255)));
    gkv_tensor w = ramp(1, 1);
    uint64_t id = 0;
    CHECK_REFUSED(gkv_init(kv, scratch_repeat("k", 1025), w, NULL), "1024");
    CHECK_REFUSED(gkv_init(kv, "w", w, scratch_text("shape=%s1", scratch_repeat("1x", 16))), "16");
    CHECK_REFUSED(gkv_init(kv, "w", GKV_U8(w.data, (UINT64_C(1) << 48) + 1), NULL), "2^48");
    CHECK_REFUSED(gkv_init_table(kv, "t", "dim=65537"), "65536");
    CHECK_REFUSED(gkv_delete_rows(kv, "t", &id, 16777217), "16777216");
    CHECK_REFUSED(gkv_execute(kv, OP(GKV_BARRIER), 1048577, NULL), "1048576");

    CHECK_OK(gkv_init(kv, scratch_repeat("k", 1024), w,
                      scratch_text("shape=%s1", scratch_repeat("1x", 15))));
    CHECK_OK(gkv_init_table(kv, "t", "dim=65536"));
    CHECK_OK(gkv_pull_rows(kv, "t", &id, 1, ramp(65536, 0)));
    CHECK_OK(gkv_close(kv));
}

/* If the work grew with the square of the batch, this would outlast the suite's timeout. */
Test(limits, the_largest_batch_may_push_one_key_throughout)
{
    const size_t count = UNDER_ASAN ? 1000 : GKV_MAX_BATCH;
    use_servers(0);
    gkv *kv = must_open(NULL);
    gkv_tensor one = ramp(1, 1), sum = ramp(1, 0);
    CHECK_OK(gkv_init(kv, "w", sum, NULL));
    gkv_op *ops = scratch_alloc(count * sizeof *ops);
    for (size_t i = 0; i < count; i++)
        ops[i] = (gkv_op){GKV_PUSH, .key = "w", .in = one};
    CHECK_OK(gkv_execute(kv, ops, count, NULL));
    CHECK_OK(gkv_pull(kv, "w", sum));
    CHECK_RAMP(sum, count);
    CHECK_OK(gkv_close(kv));
}

static int init_until_refused(gkv *kv, gkv_tensor value)
{
    int keys = 0;
    gkv_status status;
    while ((status = gkv_init(kv, GKV_INT_KEY(keys), value, NULL)) == GKV_OK)
        CHECK(++keys < 1000);
    CHECK(status == GKV_E_MEMORY);
    CHECK_CONTAINS(gkv_error(), "--max-memory");
    return keys;
}

Test(limits, a_full_daemon_trains_what_it_holds_and_recovers)
{
    use_daemon(daemon_start(ARGV("--threads", "1", "--max-memory", "8M")));
    gkv_tensor w = ramp(64 * KIB, 1), large = ramp(8 * MIB, 1);
    gkv *kv = must_open("job=full");
    int keys = init_until_refused(kv, w);
    CHECK(keys > 0);

    gkv *other = must_open("log=off");
    CHECK_STATUS(gkv_allreduce(other, "sum", large, NULL), GKV_E_MEMORY);
    CHECK_CONTAINS(gkv_error(), "--max-memory");
    CHECK_STATUS(gkv_close(other), GKV_E_MEMORY);

    for (int i = 0; i < keys; i++) {
        ramp_fill(w, (float)i);
        CHECK_OK(gkv_pushpull(kv, GKV_INT_KEY(i), w, w));
        CHECK_RAMP(w, i);
    }
    CHECK_OK(gkv_close(kv));

    kv = must_open("job=full role=observer");
    CHECK_OK(gkv_drop(kv));
    CHECK_OK(gkv_close(kv));
    kv = must_open(NULL);
    CHECK(init_until_refused(kv, w) == keys);
    CHECK_OK(gkv_close(kv));
}

static rlim_t limit_descriptors(pid_t pid, rlim_t most)
{
    struct rlimit before;
    CHECK(prlimit(pid, RLIMIT_NOFILE, NULL, &before) == 0);
    CHECK(prlimit(pid, RLIMIT_NOFILE, &(struct rlimit){most, before.rlim_max}, NULL) == 0);
    return before.rlim_cur;
}

Test(limits, a_daemon_without_descriptors_serves_its_workers_and_recovers)
{
    test_daemon daemon = daemon_start(ARGV("--threads", "1", "--data-dir", scratch_path("data")));
    use_daemon(daemon);
    gkv *kv = must_open("job=held log=off"), *late;
    gkv_tensor w = ramp(100, 1);
    CHECK_OK(gkv_init(kv, "w", w, NULL));
    rlim_t usual = limit_descriptors(daemon.process->pid, 3);

    CHECK_STATUS(gkv_open(&late, "connect_timeout=0.2 log=off"), GKV_E_TIMEOUT);
    CHECK_CONTAINS(gkv_error(), "does not answer");
    process_await_line(daemon.process, "cannot accept a connection: Too many open files");
    CHECK_OK(gkv_pushpull(kv, "w", w, w));
    CHECK_RAMP(w, 1);
    CHECK_STATUS(gkv_checkpoint(kv, NULL, 0, 0, NULL), GKV_E_SYSTEM);
    CHECK_CONTAINS(gkv_error(), "Too many open files");

    limit_descriptors(daemon.process->pid, usual);
    CHECK_OK(gkv_checkpoint(kv, NULL, 0, 0, NULL));
    check_servers_work();
    CHECK_OK(gkv_close(kv));
}

Test(limits, a_worker_without_descriptors_says_so_and_recovers)
{
    use_servers(2);
    int before = process_descriptors(getpid());
    gkv *kv;
    for (rlim_t most = 3;; most++) {
        rlim_t usual = limit_descriptors(0, most);
        gkv_status status = gkv_open(&kv, NULL);
        limit_descriptors(0, usual);
        if (status == GKV_OK)
            break;
        CHECK_CONTAINS(gkv_error(), "Too many open files");
        CHECK(process_descriptors(getpid()) == before);
    }
    CHECK_OK(gkv_barrier(kv));
    CHECK_OK(gkv_close(kv));
}

/* ASan holds freed memory back, and finds leaks by itself. */
static void check_growth(pid_t pid, uint64_t before_bytes, uint64_t allowed_bytes)
{
    uint64_t after_bytes = process_resident_bytes(pid);
    CHECK_THAT(UNDER_ASAN || after_bytes <= before_bytes + allowed_bytes,
               "process %d grew from %zu to %zu KiB", pid, (size_t)(before_bytes / KIB),
               (size_t)(after_bytes / KIB));
}

Test(limits, memory_levels_off_over_a_million_operations)
{
    enum { KEYS = 1000, STEPS = UNDER_ASAN ? 100 : 1000 };
    pid_t daemon = use_servers(1)->process->pid;
    gkv *kv = must_open("optimizer=add");
    gkv_op *ops = scratch_alloc(KEYS * sizeof *ops);
    for (int i = 0; i < KEYS; i++) {
        ops[i] = (gkv_op){GKV_PUSHPULL, .key = scratch_text("%d", i), ramp(4, 1), ramp(4, 0)};
        CHECK_OK(gkv_init(kv, ops[i].key, ops[i].out, NULL));
    }
    uint64_t theirs = 0, ours = 0;
    for (int step = 0; step < STEPS; step++) {
        CHECK_OK(gkv_execute(kv, ops, KEYS, NULL));
        if (step == STEPS / 10) {
            theirs = process_resident_bytes(daemon);
            ours = process_resident_bytes(getpid());
        }
    }
    CHECK_RAMP(ops[KEYS - 1].out, STEPS);
    check_growth(daemon, theirs, 4 * MIB);
    check_growth(getpid(), ours, 4 * MIB);
    CHECK_OK(gkv_close(kv));
}

Test(limits, memory_and_descriptors_level_off_over_a_thousand_runs)
{
    enum { RUNS = UNDER_ASAN ? 200 : 1000 };
    pid_t daemon = use_servers(1)->process->pid;
    int descriptors = process_descriptors(daemon);
    gkv_tensor w = ramp(1000, 1);
    uint64_t resident = 0;
    for (int run = 0; run < RUNS; run++) {
        gkv *kv = must_open(run % 2 ? "job=kept log=error" : NULL);
        CHECK_OK(gkv_init(kv, "w", w, NULL));
        CHECK_OK(gkv_pushpull(kv, "w", w, w));
        CHECK_OK(gkv_close(kv));
        if (run == RUNS / 10)
            resident = process_resident_bytes(daemon);
    }
    AWAIT(process_descriptors(daemon) == descriptors);
    check_growth(daemon, resident, 2 * MIB);
}

static void ask_for_gigabytes(int rank UNUSED, void *arg UNUSED)
{
    gkv *kv = must_open("job=greedy timeout=10m");
    gkv_tensor w = ramp(4 * MIB, 1);
    CHECK_OK(gkv_init(kv, "w", w, NULL));
    CHECK_OK(gkv_pull(kv, "w", w));
    puts("declared");
    AWAIT(access(scratch_path("measured"), F_OK) == 0);
    uint64_t received = gkv_bytes_received(kv);
    for (int i = 0; i < 1000; i++)
        gkv_request_free(must_submit(kv, OP(GKV_PULL, .key = "w", .out = w)));
    AWAIT(gkv_bytes_received(kv) > received + MIB);
    puts("asked");
    pause();
}

Test(limits, a_client_that_stops_reading_costs_little_and_stalls_nobody)
{
    pid_t daemon = use_servers(1)->process->pid;
    check_servers_work();
    process *greedy = rank_start(0, 1, ask_for_gigabytes, NULL);
    process_await_line(greedy, "declared");
    uint64_t resident = process_resident_bytes(daemon);
    scratch_write("measured", "");
    process_await_line(greedy, "asked");
    process_freeze(greedy);

    check_servers_work();
    check_growth(daemon, resident, 32 * MIB);
    process_kill(greedy);
    check_servers_work();
}
