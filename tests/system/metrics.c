#include "tests/system/workers.h"

#include <stdio.h>
#include <unistd.h>

/* One name as gkv_open() takes it, and as Prometheus's format spells it. */
#define JOB_OPTION "job=\"a \\\"b\\\"\n\\\\é\""
#define JOB_LABEL "job_name=\"a \\\"b\\\"\\n\\\\é\""

enum { LEN = 1 << 20, ROUNDS = 5 };

TestSuite(metrics, .timeout = 90);

static const char *endpoint;

static test_daemon start(void)
{
    test_daemon daemon =
        daemon_start(ARGV("--threads", "3", "--metrics", "0", "--max-memory", "1G"));
    endpoint = process_await_line(daemon.process, "metrics on ");
    use_daemon(daemon);
    return daemon;
}

#define REQUEST(path, ...) CURL(__VA_ARGS__, scratch_text("%s%s", endpoint, path))

static const char *scrape(void)
{
    return REQUEST("/metrics", "--fail");
}

static double value_of(const char *page, const char *series)
{
    const char *start_of_line = scratch_text("\ngradkv_%s ", series);
    CHECK_CONTAINS(page, start_of_line);
    return strtod(strstr(page, start_of_line) + strlen(start_of_line), NULL);
}

static void check_with_promtool(const char *page)
{
    if (!program_is_installed("promtool")) {
        /* Not cr_log_warn(), which Criterion counts as a failed assertion. */
        fputs("promtool is missing, so the format is not checked: deploy/install-deps lint\n",
              stderr);
        return;
    }
    (void)RUN_OK("sh", "-c", "promtool check metrics <\"$0\"", scratch_write("page", page));
}

static void train_with_rank_1_late(int rank, void *arg UNUSED)
{
    gkv *kv = must_open(JOB_OPTION);
    gkv_tensor x = GKV_F32(scratch_alloc(LEN * sizeof(float)), LEN);
    CHECK_OK(gkv_init(kv, "w", x, "codec=bf16"));
    for (int round = 0; round < ROUNDS; round++) {
        if (rank == 1)
            usleep(200000); /* the lateness that is to be measured */
        CHECK_OK(gkv_pushpull(kv, "w", x, x));
    }
    CHECK_OK(gkv_close(kv));
}

Test(metrics, count_a_job_over_all_lanes_whatever_its_name)
{
    start();
    check_with_promtool(scrape());
    ranks_run(2, train_with_rank_1_late, NULL);
    AWAIT(value_of(scrape(), "connections") == 0);
    const char *page = scrape();
    check_with_promtool(page);

    const double bytes = LEN * sizeof(float);
    CHECK(value_of(page, "memory_limit_bytes") == GIB);
    CHECK(value_of(page, "memory_bytes") >= bytes);
    CHECK(value_of(page, "job_memory_bytes{" JOB_LABEL "}") == value_of(page, "memory_bytes"));
    CHECK(value_of(page, "job_keys{" JOB_LABEL "}") == 1);
    CHECK(value_of(page, "job_value_bytes{" JOB_LABEL "}") == bytes);
    CHECK(value_of(page, "job_rounds_total{" JOB_LABEL "}") == ROUNDS);
    CHECK(value_of(page, "job_round_seconds_count{" JOB_LABEL "}") == ROUNDS);
    CHECK(value_of(page, "job_round_seconds_bucket{" JOB_LABEL ",le=\"+Inf\"}") == ROUNDS);
    CHECK(value_of(page, "job_failed_runs_total{" JOB_LABEL "}") == 0);

    /* Two ranks push half-size gradients, and the initial value may or may not be counted. */
    double wire = value_of(page, "job_wire_bytes_total{" JOB_LABEL ",direction=\"in\"}");
    CHECK(wire >= ROUNDS * bytes && wire <= (ROUNDS + 1) * bytes);
    CHECK(value_of(page, "network_bytes_total{direction=\"in\"}") > wire);
    double ratio = value_of(page, "job_compression_ratio{" JOB_LABEL ",direction=\"in\"}");
    CHECK(ratio > 1.8 && ratio <= 2);
    CHECK(value_of(page, "rank_kept_waiting_seconds_total{" JOB_LABEL ",rank=\"1\"}") >
          value_of(page, "rank_kept_waiting_seconds_total{" JOB_LABEL ",rank=\"0\"}"));
}

Test(metrics, count_errors)
{
    int fd = socket_connect(start().port);
    socket_send(fd, "GET /\r\n", 7);
    socket_await_close(fd);
    const char *page = scrape();
    CHECK(value_of(page, "errors_total{kind=\"bad_hello\"}") == 1);
    CHECK(value_of(page, "errors_total{kind=\"denied\"}") == 0);
}

Test(metrics, count_the_rows_of_tables)
{
    start();
    gkv *kv = must_open("job=j");
    uint64_t ids[1000];
    float rows[2 * COUNT_OF(ids)] = {0};
    for (size_t i = 0; i < COUNT_OF(ids); i++)
        ids[i] = i;
    CHECK_OK(gkv_init_table(kv, "t", "dim=2 max_rows=100"));
    CHECK_OK(gkv_set_rows(kv, "t", ids, COUNT_OF(ids), GKV_F32(rows, COUNT_OF(rows))));
    const char *page = scrape();
    CHECK(value_of(page, "job_table_rows{job_name=\"j\"}") == 100);
    CHECK(value_of(page, "job_evicted_rows_total{job_name=\"j\"}") == 900);
    CHECK(value_of(page, "job_value_bytes{job_name=\"j\"}") == 800);
    CHECK_OK(gkv_delete(kv, "t"));
    CHECK(value_of(scrape(), "job_table_rows{job_name=\"j\"}") == 0);
    CHECK_OK(gkv_close(kv));
}

Test(metrics, endpoint_is_on_loopback_and_has_limits)
{
    start();
    CHECK_CONTAINS(endpoint, "127.0.0.1:");
#define STATUS(path, ...) REQUEST(path, "-o", "/dev/null", "-w", "%{http_code}", __VA_ARGS__)
    cr_assert_str_eq(STATUS("/healthz", "--head"), "200");
    cr_assert_str_eq(STATUS("/other", "--get"), "404");
    cr_assert_str_eq(STATUS("/metrics", "-X", "DELETE"), "501");
    cr_assert_str_eq(STATUS("/metrics", "-H", scratch_text("Long: %09000d", 0)), "400");
    cr_assert_str_eq(STATUS("/metrics?a=1", "--get"), "200");
}
