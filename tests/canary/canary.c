/* Tests that go wrong in ways that are easy to miss. tests/canary/check runs each alone, and
 * requires that the run fails. */
#include "tests/support/support.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

TestSuite(sound, .timeout = 60);
TestSuite(faulty, .timeout = 60);
TestSuite(sanitized, .timeout = 60);

static void behave(int rank, void *arg)
{
    CHECK(rank >= 0 && !arg);
}

Test(sound, passes)
{
    ranks_run(2, behave, NULL);
    CHECK_CONTAINS(RUN_OK("echo", "hello"), "hello");
}

Test(sound, skips)
{
    cr_skip_test("which is no failure");
}

static void fail(void)
{
    cr_assert_fail();
}

Test(faulty, fails_in_its_teardown, .fini = fail)
{
}

Test(faulty, exits_midway)
{
    exit(0);
}

Test(faulty, exits_midway_without_handlers)
{
    _exit(0);
}

Test(faulty, hangs, .timeout = 0.2)
{
    for (;;)
        pause();
}

Test(faulty, has_a_rank_that_fails)
{
    ranks_run(2, behave, "unwanted");
}

Test(faulty, has_a_daemon_that_stops_badly)
{
    process_start(ARGV("sleep", "60"))->must_stop_cleanly = true;
}

static void leak(int rank, void *arg)
{
    (void)rank, (void)arg;
    static void *volatile lost;
    for (int i = 0; i < 100; i++)
        lost = malloc(100);
    CHECK(lost);
}

Test(sanitized, leaks)
{
    leak(0, NULL);
}

Test(sanitized, has_a_rank_that_leaks)
{
    ranks_run(1, leak, NULL);
}

Test(sanitized, overflows_an_int)
{
    volatile int largest = INT_MAX;
    largest += 1;
    CHECK(largest != 0);
}
