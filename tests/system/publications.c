/* Publications through the C interface: boxes and slices, and what servers keep of them. */
#include "tests/system/workers.h"
#include "wire/pages.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

TestSuite(publications, .timeout = 120);

enum { ROWS = 601, COLUMNS = 7, DEPTH = 131, CELLS = ROWS * COLUMNS * DEPTH };

static const uint64_t cube_shape[] = {ROWS, COLUMNS, DEPTH};

/* One element in 100 changes from a version to the next. */
static uint32_t cell(uint64_t index, uint64_t version)
{
    return (uint32_t)(index * 2654435761U + (index + version) / 100);
}

static uint64_t index_in_cube(uint64_t n, const uint64_t *start, const uint64_t *extent)
{
    return ((n / extent[2] / extent[1] + start[0]) * COLUMNS + n / extent[2] % extent[1] +
            start[1]) *
               DEPTH +
           n % extent[2] + start[2];
}

static gkv_named_tensor box_of_cube(uint64_t version, const uint64_t *start, const uint64_t *extent)
{
    uint64_t count = extent[0] * extent[1] * extent[2];
    uint32_t *values = scratch_alloc(count * sizeof *values + 1);
    for (uint64_t n = 0; n < count; n++)
        values[n] = cell(index_in_cube(n, start, extent), version);
    return (gkv_named_tensor){"cube", "U32", 3, cube_shape, start, extent, values};
}

static const uint64_t origin[3];

static void publish_cube(gkv *kv, uint64_t version)
{
    gkv_named_tensor cube = box_of_cube(version, origin, cube_shape);
    uint64_t got;
    CHECK_OK(gkv_publish(kv, "p", &cube, 1, &version, sizeof version, 0, &got, NULL));
    CHECK(got == version);
}

static void check_fetch(gkv_follower *f, uint64_t version, const uint64_t *start,
                        const uint64_t *extent)
{
    const gkv_fetched *fetched;
    CHECK_OK(gkv_follower_fetch(f, PATIENCE_S, &fetched));
    CHECK(fetched->version == version && fetched->tensor_count == 1);
    CHECK(memcmp(fetched->tensors[0]->shape, extent, sizeof cube_shape) == 0);
    void *out = scratch_alloc(fetched->tensors[0]->bytes + 1);
    CHECK_OK(gkv_follower_apply(f, 0, &out, 1));
    CHECK(memcmp(out, box_of_cube(version, start, extent).data, fetched->tensors[0]->bytes) == 0);
}

static gkv_follower *follow_cube(gkv *kv)
{
    gkv_follower *f;
    CHECK_OK(gkv_follow(kv, "p", NULL, 0, 0, &f));
    return f;
}

Test(publications, a_follower_that_is_behind_gets_only_what_changed)
{
    use_servers(2);
    gkv *writing = must_open("role=observer job=j"), *reading = must_open("role=observer job=j");
    gkv_follower *f = follow_cube(reading);
    CHECK_STATUS(gkv_follower_fetch(f, 0.01, NULL), GKV_E_PENDING);
    publish_cube(writing, 1);
    check_fetch(f, 1, origin, cube_shape);

    uint64_t sent = gkv_bytes_sent(writing), received = gkv_bytes_received(reading);
    for (uint64_t version = 2; version <= 4; version++)
        publish_cube(writing, version);
    check_fetch(f, 4, origin, cube_shape);
    uint64_t changes = 3 * CELLS / 100;
    CHECK(gkv_bytes_sent(writing) - sent < 2 * changes);
    CHECK(gkv_bytes_received(reading) - received < 2 * changes);

    for (uint64_t version = 5; version <= 30; version++) /* more than the servers keep */
        publish_cube(writing, version);
    check_fetch(f, 30, origin, cube_shape);
    CHECK_OK(gkv_close(writing));
    CHECK_OK(gkv_close(reading));
}

/* Two ranks cut the first dimension, and each of their halves is cut again along the last. The
 * fifth has nothing, and the sixth the same as the first. */
static void publish_a_box(int rank, void *arg UNUSED)
{
    static const uint64_t starts[][3] = {{0}, {0, 0, 100}, {200}, {200, 0, 3}, {ROWS}, {0}};
    static const uint64_t extents[][3] = {{200, COLUMNS, 100}, {200, COLUMNS, 31},
                                          {401, COLUMNS, 3},   {401, COLUMNS, 128},
                                          {0, COLUMNS, DEPTH}, {200, COLUMNS, 100}};
    gkv *kv = must_open("job=j");
    gkv_named_tensor box = box_of_cube(1, starts[rank], extents[rank]);
    CHECK_STATUS(gkv_publish(kv, "p", &box, rank != 2, NULL, 0, GKV_COLLECTIVE, NULL, NULL),
                 GKV_E_MISMATCH);
    CHECK_CONTAINS(gkv_error(), "tensor 'cube': only ");
    box.dtype = rank == 3 ? "u32" : box.dtype;
    CHECK_STATUS(gkv_publish(kv, "p", &box, 1, NULL, 0, GKV_COLLECTIVE, NULL, NULL), GKV_E_INVALID);

    for (uint64_t version = 1; version <= 2; version++) {
        gkv_request *r;
        box = box_of_cube(version, starts[rank], extents[rank]);
        CHECK_OK(gkv_publish(kv, "p", &box, 1, NULL, 0, GKV_COLLECTIVE, NULL, &r));
        memset((void *)box.data, 0, extents[rank][0] * COLUMNS * extents[rank][2] * 4);
        CHECK_OK(gkv_barrier(kv));
        if (version == 1) {
            CHECK_OK(gkv_wait(r, -1));
            CHECK(gkv_request_result(r, 0)->version == 1);
        }
        gkv_request_free(r);
    }
    CHECK_OK(gkv_close(kv));
}

Test(publications, boxes_of_several_ranks_are_read_in_slices_of_any_dimension)
{
    use_servers(2);
    ranks_run(6, publish_a_box, NULL);
    gkv *kv = must_open("role=observer job=j");
    check_fetch(follow_cube(kv), 2, origin, cube_shape);
    static const gkv_slice slices[] = {{"cube", 0, 150, 590}, {"cube", 0, 600, 601},
                                       {"cube", 1, 2, 5},     {"cube", 2, 2, 101},
                                       {"cube", 2, 130, 131}, {"cube", 1, 3, 3}};
    for (const gkv_slice *s = slices; s < slices + COUNT_OF(slices); s++) {
        uint64_t start[3] = {0}, extent[] = {ROWS, COLUMNS, DEPTH};
        start[s->dim] = s->start;
        extent[s->dim] = s->stop - s->start;
        gkv_follower *f;
        CHECK_OK(gkv_follow(kv, "p", s, 1, 0, &f));
        check_fetch(f, 2, start, extent);
        gkv_follower_free(f);
    }
    CHECK_OK(gkv_close(kv));
}

static test_daemon start_keeper(int number, const char *address, const char *threads)
{
    return daemon_start(ARGV("--data-dir", scratch_path(scratch_text("data-%d", number)),
                             "--threads", threads, "--listen", address));
}

Test(publications, the_newest_version_outlasts_crashes_and_a_change_of_lanes)
{
    test_daemon daemons[] = {start_keeper(0, "127.0.0.1:0", "2"),
                             start_keeper(1, "127.0.0.1:0", "1")};
    const char *options =
        scratch_text("role=observer job=j servers=%s,%s", daemons[0].address, daemons[1].address);
    gkv *kv = must_open(options);
    gkv_follower *lasting = follow_cube(kv);
    uint64_t version = 0;
    for (const char *const *threads = ARGV("3", "1", "1", "2"); *threads; threads++) {
        for (int n = 0; n < 3; n++)
            publish_cube(kv, ++version);
        for (int i = 0; i < 2; i++) {
            process_kill(daemons[i].process);
            daemons[i] = start_keeper(i, daemons[i].address, *threads);
        }
        check_fetch(lasting, version, origin, cube_shape);
        check_fetch(follow_cube(kv), version, origin, cube_shape);
    }
    gkv_close(kv);
}

static void each_file(const char *pattern, void (*visit)(const char *path))
{
    glob_t found;
    CHECK(glob(scratch_path(pattern), 0, NULL, &found) == 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        visit(found.gl_pathv[i]);
    globfree(&found);
}

static void cut_short(const char *path)
{
    CHECK(truncate(path, 300) == 0);
}

Test(publications, damaged_files_are_reported_and_never_served)
{
    test_daemon daemon = start_keeper(0, "127.0.0.1:0", "2");
    use_daemon(daemon);
    gkv *kv = must_open("role=observer job=j");
    publish_cube(kv, 1);
    process_stop(daemon.process);
    each_file("data-0/published/*/*.lane-2-of-2.gkv", cut_short);
    daemon = start_keeper(0, daemon.address, "2");
    CHECK_CONTAINS(process_err(daemon.process), "is set aside: publication 'p' of job 'j'");

    gkv_follower *f = follow_cube(kv);
    CHECK_STATUS(gkv_follower_fetch(f, 0, NULL), GKV_E_PENDING);
    publish_cube(kv, 1);
    check_fetch(f, 1, origin, cube_shape);
    gkv_close(kv);
}

Test(publications, one_that_is_removed_or_dropped_stays_gone)
{
    test_daemon daemon = start_keeper(0, "127.0.0.1:0", "2");
    use_daemon(daemon);
    for (int drops = 0; drops < 2; drops++) {
        gkv *kv = must_open("role=observer job=j");
        publish_cube(kv, 1);
        CHECK_OK(drops ? gkv_drop(kv) : gkv_unpublish(kv, "p"));
        CHECK_STATUS(gkv_unpublish(kv, "p"), GKV_E_NOT_FOUND);
        CHECK_OK(gkv_close(kv));
        process_kill(daemon.process);
        daemon = start_keeper(0, daemon.address, "2");

        gkv_list *jobs;
        kv = must_open("role=observer job=j");
        CHECK_OK(gkv_jobs(kv, &jobs));
        CHECK(gkv_list_count(jobs) == 0);
        gkv_list_free(jobs);
        CHECK_OK(gkv_close(kv));
    }
}

Test(publications, a_server_that_lost_its_part_is_named_until_the_next_version)
{
    test_daemon *daemons = use_servers(2);
    gkv *kv = must_open("role=observer job=j");
    publish_cube(kv, 1);
    int away = publication_server(publication_id("p"), 2) == 0;
    process_kill(daemons[away].process);
    daemon_start(ARGV("--listen", daemons[away].address));

    gkv_follower *f = follow_cube(kv);
    CHECK_STATUS(gkv_follower_fetch(f, 0.05, NULL), GKV_E_PENDING);
    CHECK_CONTAINS(gkv_error(),
                   scratch_text("%s has lost its part of version 1", daemons[away].address));
    publish_cube(kv, 2);
    check_fetch(f, 2, origin, cube_shape);
    gkv_close(kv);
}

Test(publications, servers_in_another_order_are_refused)
{
    test_daemon *daemons = use_servers(2);
    gkv *kv = must_open("role=observer job=j");
    gkv *wrong = must_open(
        scratch_text("role=observer job=j servers=%s,%s", daemons[1].address, daemons[0].address));
    publish_cube(kv, 1);
    CHECK_STATUS(gkv_publish(wrong, "p", NULL, 0, NULL, 0, 0, NULL, NULL), GKV_E_MISMATCH);
    CHECK_STATUS(gkv_follower_fetch(follow_cube(wrong), 0, NULL), GKV_E_MISMATCH);
    check_fetch(follow_cube(kv), 1, origin, cube_shape);
    CHECK_OK(gkv_close(wrong));
    CHECK_OK(gkv_close(kv));
}

Test(publications, metrics_tell_how_far_behind_a_follower_is)
{
    test_daemon daemon = daemon_start(ARGV("--metrics", "127.0.0.1:0"));
    use_daemon(daemon);
    gkv *kv = must_open("role=observer job=j name='a \"reader\"'");
    publish_cube(kv, 1);
    check_fetch(follow_cube(kv), 1, origin, cube_shape);
    publish_cube(kv, 2);
    publish_cube(kv, 3);

    const char *endpoint = process_await_line(daemon.process, "metrics on ");
    const char *page = CURL(scratch_text("%s/metrics", endpoint));
    CHECK_CONTAINS(page, "gradkv_publication_version{job_name=\"j\",publication=\"p\"} 3\n");
    const char *line = strstr(page, "gradkv_follower_versions_behind{");
    CHECK_CONTAINS(line, "publication=\"p\",follower=\"a \\\"reader\\\"\",address=");
    CHECK(strncmp(strchr(line, '}'), "} 2\n", 4) == 0);
    CHECK_OK(gkv_close(kv));
}
