/* The test programs' main(). Left to itself, Criterion exits with 0 after a leak, undefined
 * behaviour, a failed assertion in a fixture, an exit(0) in the middle of a test and a filter that
 * matches nothing, and it lets a test without a timeout hang. Each of these fails the run here. */
#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <criterion/criterion.h>
#include <criterion/hooks.h>
#include <criterion/internal/ordered-set.h>
#include <criterion/stats.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if UNDER_ASAN
#include <sanitizer/lsan_interface.h>
#endif

/* A file that exists from a test's start to its end. */
static const char *running_mark(const struct criterion_test *test)
{
    return scratch_text("%s/%s::%s", scratch_root(), test->category, test->name);
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker and the sanitizers choose these names. */
void __real_criterion_internal_test_setup(void);
void __wrap_criterion_internal_test_setup(void);
void __wrap_criterion_internal_test_setup(void)
{
    struct criterion_test_extra_data test; /* Criterion's own copy is misaligned */
    memcpy(&test, (const void *)criterion_current_test->data, sizeof test);
    if (!test.signal && !test.exit_code)
        close(creat(running_mark(criterion_current_test), 0600));
    __real_criterion_internal_test_setup();
}

void __real_criterion_internal_test_teardown(void);
void __wrap_criterion_internal_test_teardown(void);
void __wrap_criterion_internal_test_teardown(void)
{
    __real_criterion_internal_test_teardown();
    unlink(running_mark(criterion_current_test));
}

const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
    return "abort_on_error=1";
}

const char *__ubsan_default_options(void);
const char *__ubsan_default_options(void)
{
    return "halt_on_error=1:abort_on_error=1:print_stacktrace=1";
}
/* NOLINTEND(bugprone-reserved-identifier) */

static bool spoiled;

static void spoil(const char *name, const char *why)
{
    fprintf(stderr, "[FAIL] %s %s\n", name, why);
    spoiled = true;
}

ReportHook(POST_ALL)(struct criterion_global_stats *stats)
{
    if (stats->nb_tests == stats->tests_skipped)
        spoil("no test", "has run");
    if (stats->asserts_failed > 0)
        spoiled = true;
    for (const struct criterion_suite_stats *suite = stats->suites; suite; suite = suite->next)
        for (const struct criterion_test_stats *t = suite->tests; t; t = t->next)
            if (t->test_status == CR_STATUS_PASSED && access(running_mark(t->test), F_OK) == 0)
                spoil(t->test->name, "did not run to its end");
}

static void require_timeouts(struct criterion_test_set *tests)
{
    FOREACH_SET(struct criterion_suite_set * set, tests->suites)
    {
        if (!set->tests || (set->suite.data && set->suite.data->timeout > 0))
            continue;
        spoil(set->suite.name, "needs TestSuite(..., .timeout = ...)");
    }
}

/* The runner leaks when a test starts whose deadline is earlier than that of one still running, and
 * LeakSanitizer then fails the run. So there, every suite gets the longest timeout. */
static void level_timeouts(struct criterion_test_set *tests)
{
    double longest = 0;
    for (int pass = 0; pass < 2; pass++) {
        FOREACH_SET(struct criterion_suite_set * set, tests->suites)
        {
            if (set->suite.data && set->suite.data->timeout > longest)
                longest = set->suite.data->timeout;
            if (set->suite.data)
                set->suite.data->timeout = longest;
        }
    }
}

/* The developer's own servers and launcher must not leak into the tests. */
static void clear_environment(void)
{
    static const char *const prefixes[] = {
        "GRADKV_", "RANK",   "WORLD_SIZE",           "MASTER_",      "TORCHELASTIC_", "OMPI_COMM_",
        "PMI_",    "SLURM_", "JOB_COMPLETION_INDEX", "NOTIFY_SOCKET"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        for (char **entry = environ; *entry;) {
            if (strstr(*entry, prefixes[i]) == *entry)
                unsetenv(scratch_text("%.*s", (int)strcspn(*entry, "="), *entry));
            else
                entry++;
        }
    }
    if (getenv("TEST_OVER_TCP"))
        setenv("GRADKV_SHARED_MEMORY", "off", 1);
}

int main(int argc, char **argv)
{
#if UNDER_ASAN
    __lsan_disable(); /* only the runner comes here, and it leaks the reason for a skip */
#endif
    struct criterion_test_set *tests = criterion_initialize();
    if (criterion_handle_args(argc, argv, true)) {
        require_timeouts(tests);
        if (UNDER_ASAN)
            level_timeouts(tests);
        clear_environment();
        scratch_root_create();
        if (!criterion_run_all_tests(tests))
            spoiled = true;
        scratch_root_remove();
    }
    criterion_finalize(tests);
    return spoiled;
}
