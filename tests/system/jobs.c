/* Jobs that share a daemon, or follow each other on one. */
#include "tests/system/workers.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

TestSuite(jobs, .timeout = 120);

static void count_up(int rank UNUSED, void *factor)
{
    float step = *(float *)factor;
    gkv *kv = must_open(scratch_text("job=by-%g optimizer=add reduce=sum", step));
    gkv_tensor w = ramp(100003, 0), gradient = ramp(100003, step);
    CHECK_OK(gkv_init(kv, "w", w, NULL));
    for (int round = 1; round <= 50; round++) {
        CHECK_OK(gkv_pushpull(kv, "w", gradient, w));
        CHECK_RAMP(w, 2 * step * (float)round);
    }
    CHECK_OK(gkv_close(kv));
}

Test(jobs, the_same_key_in_two_jobs_is_two_keys)
{
    use_servers(2);
    process **first = ranks_start(2, count_up, &(float){1});
    ranks_run(2, count_up, &(float){100});
    ranks_join(first);
}

Test(jobs, one_process_may_hold_two)
{
    use_servers(1);
    gkv *a = must_open("job=a"), *b = must_open("job=b");
    gkv_tensor of_a = ramp(10, 1), of_b = ramp(20, 2);
    CHECK_OK(gkv_init(a, "w", of_a, NULL));
    CHECK_OK(gkv_init(b, "w", of_b, NULL));
    CHECK_OK(gkv_close(a));
    CHECK_OK(gkv_pull(b, "w", of_b));
    CHECK_RAMP(of_b, 2);
    CHECK_OK(gkv_close(b));
}

static void linger(int rank UNUSED, void *arg UNUSED)
{
    gkv *kv = must_open("job=again timeout=10m");
    CHECK_OK(gkv_init(kv, "w", ramp(SPANS_SERVERS, 1), NULL));
    CHECK_OK(gkv_barrier(kv));
    puts("ready");
    AWAIT(access(scratch_path("restarted"), F_OK) == 0);
    gkv_tensor poison = ramp(SPANS_SERVERS, 1000);
    CHECK_STATUS(gkv_pushpull(kv, "w", poison, poison), GKV_E_LOST);
    gkv_close(kv);
}

static void take_over(int rank UNUSED, void *arg UNUSED)
{
    gkv *kv = must_open("job=again");
    gkv_tensor w = ramp(SPANS_SERVERS, 0);
    CHECK_OK(gkv_init(kv, "w", w, NULL));
    CHECK_RAMP(w, 1);
    puts("ready");
    AWAIT(access(scratch_path("refused"), F_OK) == 0);
    CHECK_OK(gkv_pushpull(kv, "w", w, w));
    CHECK_RAMP(w, 2);
    CHECK_OK(gkv_close(kv));
}

Test(jobs, a_worker_of_an_older_run_is_refused)
{
    use_servers(2);
    process **old = ranks_start(2, linger, NULL);
    process_await_line(old[0], "ready");
    process_await_line(old[1], "ready");
    process_freeze(old[1]);
    process_kill(old[0]);

    process **fresh = ranks_start(2, take_over, NULL);
    process_await_line(fresh[1], "ready");
    scratch_write("restarted", "");
    process_thaw(old[1]);
    ranks_join(old);
    scratch_write("refused", "");
    ranks_join(fresh);
}

/* One step from 10 with a gradient of 4. Returns the weights. */
static gkv_tensor run_script(const char *options, size_t len, bool resumes)
{
    gkv *kv = must_open(options);
    gkv_tensor w = ramp(len, 10);
    CHECK(gkv_resumed(kv) == resumes);
    CHECK_OK(gkv_init(kv, "w", w, "optimizer=sgd"));
    CHECK_OK(gkv_pushpull(kv, "w", ramp(len, 4), w));
    CHECK_OK(gkv_close(kv));
    return w;
}

Test(jobs, an_unnamed_job_starts_afresh_each_time)
{
    use_servers(2);
    CHECK_RAMP(run_script("lr=0.25", SPANS_SERVERS, false), 9);
    CHECK_RAMP(run_script("lr=0.25", SPANS_SERVERS, false), 9);
    CHECK_RAMP(run_script("lr=0.75", 50, false), 7);
}

static void resume(int rank UNUSED, void *arg UNUSED)
{
    CHECK_RAMP(run_script("job=named lr=0.25", SPANS_SERVERS, true), 8);
}

Test(jobs, a_named_job_resumes_and_says_so)
{
    use_servers(2);
    CHECK_RAMP(run_script("job=named lr=0.25", SPANS_SERVERS, false), 9);
    CHECK_CONTAINS(process_expect(rank_start(0, 1, resume, NULL), 0)->err, "resum");

    gkv *kv;
    CHECK_STATUS(gkv_open(&kv, "job=named if_exists=fail"), GKV_E_EXISTS);
}

Test(jobs, a_named_job_shows_what_changed_and_the_way_out)
{
    use_servers(2);
    run_script("job=named lr=0.25", 600, false);

    gkv *kv = must_open("job=named optimizer=sgd log=error");
    CHECK_STATUS(gkv_init(kv, "w", ramp(700, 1), "lr=0.25"), GKV_E_MISMATCH);
    CHECK_CONTAINS(gkv_error(), "600");
    CHECK_CONTAINS(gkv_error(), "700");
    CHECK_CONTAINS(gkv_error(), "if_exists=replace");
    CHECK_STATUS(gkv_init(kv, "w", ramp(600, 1), "lr=0.75"), GKV_E_MISMATCH);
    CHECK_CONTAINS(gkv_error(), "0.25");
    CHECK_CONTAINS(gkv_error(), "0.75");
    CHECK_CONTAINS(gkv_error(), "if_exists=replace");
    CHECK_OK(gkv_close(kv));

    CHECK_RAMP(run_script("job=named lr=0.75 if_exists=replace", 700, false), 7);
}
