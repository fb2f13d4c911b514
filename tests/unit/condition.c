/* The reports here are written from what docs/failures.md says that each condition means, and the
 * verdicts are read from its table. */
#include "roster/condition.h"

#include "tests/support/support.h"

#include <string.h>

TestSuite(condition, .timeout = 10);

/* ---- From reports to a condition ---- */

enum { BIRTH = 100, OLD_RUN = 200, LAST_RUN = 300, MOST_SLOTS = 3 };

#define BLANK .clean = true
#define ENTERED BLANK, .birth = LAST_RUN + 1 /* a new run has made a place for the job */
#define DECLARED BLANK, .birth = BIRTH, .keys = 2
#define AFTER(run) .birth = BIRTH, .touched = true, .joined = (run), .witnessed = (run)
#define RESTING AFTER(LAST_RUN), .keys = 2, .clean = true
#define FAILED AFTER(LAST_RUN), .keys = 2
#define OLD_COPY AFTER(OLD_RUN), .keys = 2, .clean = true
#define CHECKPOINTS .has_checkpoints = true
#define HALF_WRITTEN .unfinished = "w"

typedef struct example {
    const char *story;
    size_t count;
    slot_report slots[MOST_SLOTS];
} example;

static void check_order(condition_kind expected, const example *e, size_t turn, bool backwards)
{
    slot_report reports[MOST_SLOTS];
    size_t origin[MOST_SLOTS];
    for (size_t i = 0; i < e->count; i++) {
        origin[i] = (turn + (backwards ? e->count - i : i)) % e->count;
        reports[i] = e->slots[origin[i]];
    }
    condition c = condition_of(reports, e->count);
    cr_assert_eq(c.kind, expected, "%s, from slot %zu%s: condition %d, and not %d", e->story, turn,
                 backwards ? " backwards" : "", c.kind, expected);
    /* In those examples the slot that is to blame comes first. */
    if (expected == JOB_PARTLY_LOST || expected == JOB_STALE)
        cr_assert(origin[c.culprit] == 0 && origin[c.witness] != 0,
                  "%s: slot %zu is blamed, on the word of %zu", e->story, origin[c.culprit],
                  origin[c.witness]);
}

/* Turning and reversing gives every order of up to three slots. */
static void check(condition_kind expected, const example *examples, size_t count)
{
    for (const example *e = examples; e < examples + count; e++) {
        for (size_t turn = 0; turn < e->count; turn++) {
            check_order(expected, e, turn, false);
            check_order(expected, e, turn, true);
        }
    }
}

Test(condition, a_job_that_no_server_knows_is_absent)
{
    static const example examples[] = {
        {"one server", 1, {{BLANK}}},
        {"some have data directories", 3, {{BLANK, .durable = true}, {BLANK}, {BLANK}}},
        {"its first run has just entered", 2, {{ENTERED}, {ENTERED}}},
        {"that run has reached only one slot", 2, {{ENTERED}, {BLANK}}},
    };
    check(JOB_ABSENT, examples, COUNT_OF(examples));
}

Test(condition, a_job_that_only_directories_remember_is_lost)
{
    static const example examples[] = {
        {"all crashed", 2, {{BLANK, .forgotten = true}, {BLANK, .forgotten = true}}},
        {"only one kept its directory", 3, {{BLANK, .forgotten = true}, {BLANK}, {BLANK}}},
        {"the next run has entered", 2, {{ENTERED, .forgotten = true}, {ENTERED}}},
    };
    check(JOB_LOST, examples, COUNT_OF(examples));
}

Test(condition, a_job_with_nothing_but_checkpoints_is_on_disk)
{
    static const example examples[] = {
        {"one server", 1, {{BLANK, CHECKPOINTS}}},
        {"all crashed", 2, {{BLANK, CHECKPOINTS, .forgotten = true}, {BLANK, CHECKPOINTS}}},
        {"one has no files", 2, {{BLANK, CHECKPOINTS}, {BLANK, .forgotten = true}}},
        {"the next run has entered", 2, {{ENTERED, CHECKPOINTS}, {ENTERED, CHECKPOINTS}}},
    };
    check(JOB_ON_DISK, examples, COUNT_OF(examples));
}

Test(condition, a_job_whose_last_run_closed_is_at_rest)
{
    static const example examples[] = {
        {"one server", 1, {{RESTING}}},
        {"with checkpoints", 2, {{RESTING, CHECKPOINTS}, {RESTING, CHECKPOINTS}}},
        {"it was never updated", 2, {{DECLARED}, {DECLARED}}},
        {"its keys are all on one slot", 2, {{DECLARED}, {BLANK, .birth = BIRTH}}},
        {"its keys have been deleted", 1, {{BLANK, AFTER(LAST_RUN)}}},
        {"a run died while the slots joined it",
         2,
         {{OLD_COPY}, {DECLARED, .touched = true, .joined = LAST_RUN, .witnessed = OLD_RUN}}},
        {"one has not heard that all joined",
         2,
         {{RESTING}, {DECLARED, .touched = true, .joined = LAST_RUN, .witnessed = OLD_RUN}}},
    };
    check(JOB_AT_REST, examples, COUNT_OF(examples));
}

Test(condition, a_job_with_a_live_run_on_any_slot_is_running)
{
    static const example examples[] = {
        {"a new job", 1, {{ENTERED, .running = true}}},
        {"its run has changed it",
         2,
         {{FAILED, CHECKPOINTS, .running = true}, {FAILED, CHECKPOINTS, .running = true}}},
        {"the run has reached one slot", 3, {{RESTING, .running = true}, {RESTING}, {RESTING}}},
        {"a server has just crashed", 2, {{FAILED, .running = true}, {BLANK}}},
        {"an observer came too late", 2, {{RESTING, .running = true}, {RESTING, .written = true}}},
    };
    check(JOB_RUNNING, examples, COUNT_OF(examples));
}

Test(condition, a_job_that_an_observer_holds_is_being_written)
{
    static const example examples[] = {
        {"it has reached one slot", 3, {{RESTING, .written = true}, {RESTING}, {RESTING}}},
        {"a load is under way", 1, {{DECLARED, .written = true, .incomplete = true}}},
        {"a drop is half done", 2, {{BLANK, .written = true}, {RESTING, .written = true}}},
        {"a recovery is under way", 1, {{FAILED, CHECKPOINTS, .written = true}}},
    };
    check(JOB_BEING_WRITTEN, examples, COUNT_OF(examples));
}

Test(condition, a_job_whose_writer_died_is_interrupted)
{
    static const example examples[] = {
        {"a set reached one slot", 3, {{RESTING, HALF_WRITTEN}, {RESTING}, {RESTING}}},
        {"with checkpoints", 2, {{RESTING, CHECKPOINTS, HALF_WRITTEN}, {RESTING, CHECKPOINTS}}},
        {"after a failed run", 2, {{FAILED, HALF_WRITTEN}, {FAILED}}},
    };
    check(JOB_INTERRUPTED, examples, COUNT_OF(examples));
}

Test(condition, a_job_whose_loader_died_is_incomplete)
{
    static const example examples[] = {
        {"a load had set some keys",
         2,
         {{DECLARED, .incomplete = true}, {BLANK, .birth = BIRTH, .incomplete = true}}},
        {"a load had dropped one slot", 2, {{ENTERED, .incomplete = true}, {RESTING, CHECKPOINTS}}},
    };
    check(JOB_INCOMPLETE, examples, COUNT_OF(examples));
}

Test(condition, a_job_whose_run_did_not_close_has_failed)
{
    static const example examples[] = {
        {"one server", 1, {{FAILED}}},
        {"with data directories", 2, {{FAILED, .durable = true}, {FAILED, .durable = true}}},
        {"the run changed only one slot", 3, {{FAILED}, {RESTING}, {RESTING}}},
    };
    check(JOB_FAILED, examples, COUNT_OF(examples));
}

Test(condition, a_failed_job_with_a_checkpoint_has_failed_after_it)
{
    static const example examples[] = {
        {"all know both", 2, {{FAILED, CHECKPOINTS}, {FAILED, CHECKPOINTS}}},
        {"each knows one", 3, {{FAILED}, {RESTING, CHECKPOINTS}, {RESTING}}},
        {"the rollback will undo a half write", 1, {{FAILED, CHECKPOINTS, HALF_WRITTEN}}},
    };
    check(JOB_FAILED_AFTER_CHECKPOINT, examples, COUNT_OF(examples));
}

Test(condition, a_job_that_only_some_servers_hold_is_partly_lost)
{
    static const example examples[] = {
        {"one crashed", 3, {{BLANK}, {RESTING}, {RESTING}}},
        {"it has checkpoints", 2, {{BLANK, CHECKPOINTS, .forgotten = true}, {FAILED, CHECKPOINTS}}},
        {"the next run has entered", 3, {{ENTERED}, {FAILED}, {FAILED}}},
        {"it had the only key", 2, {{BLANK}, {BLANK, AFTER(LAST_RUN)}}},
        {"the job was never updated", 2, {{BLANK}, {DECLARED}}},
        {"one has an earlier job of that name",
         3,
         {{BLANK, .birth = BIRTH - 1, .keys = 2}, {RESTING}, {RESTING}}},
        {"a write was interrupted too", 2, {{BLANK}, {RESTING, HALF_WRITTEN}}},
    };
    check(JOB_PARTLY_LOST, examples, COUNT_OF(examples));
}

Test(condition, a_job_with_a_slot_that_missed_a_run_is_stale)
{
    static const example examples[] = {
        {"one is from a backup", 3, {{OLD_COPY}, {RESTING}, {RESTING}}},
        {"the run that it missed failed", 2, {{OLD_COPY, CHECKPOINTS}, {FAILED, CHECKPOINTS}}},
        {"its save has no ids", 2, {{DECLARED, .touched = true}, {RESTING}}},
        {"only one heard that all joined",
         3,
         {{OLD_COPY}, {RESTING}, {DECLARED, .joined = LAST_RUN, .witnessed = OLD_RUN}}},
    };
    check(JOB_STALE, examples, COUNT_OF(examples));
}

/* ---- From a condition to a verdict ---- */

static const char *const conditions[CONDITION_COUNT] = {
    [JOB_ABSENT] = "absent",           [JOB_LOST] = "lost",
    [JOB_ON_DISK] = "on disk",         [JOB_AT_REST] = "at rest",
    [JOB_RUNNING] = "running",         [JOB_BEING_WRITTEN] = "being written",
    [JOB_INTERRUPTED] = "interrupted", [JOB_INCOMPLETE] = "incomplete",
    [JOB_FAILED] = "failed",           [JOB_FAILED_AFTER_CHECKPOINT] = "failed after checkpoint",
    [JOB_PARTLY_LOST] = "partly lost", [JOB_STALE] = "stale",
};

static const char *const actions[ACTION_COUNT] = {
    [ACTION_OPEN] = "open",       [ACTION_READ] = "read",
    [ACTION_WRITE] = "write",     [ACTION_CHECKPOINT] = "checkpoint",
    [ACTION_RECOVER] = "recover", [ACTION_DROP] = "drop",
};

static const char *const verdicts[] = {
    [VERDICT_GO] = "yes",
    [VERDICT_WAIT] = "waits",
    [VERDICT_REFUSE] = "no",
    [VERDICT_ROLL_BACK_OR_EMPTY] = "back or empty",
    [VERDICT_ROLL_BACK_OR_MEND] = "back or as is",
    [VERDICT_ROLL_BACK_OR_REFUSE] = "back or no",
};

/* Takes the next cell off a row of the form "| a | b |", and finds it among the names. */
static size_t take_cell(char **row, const char *const *names, size_t count)
{
    char *end = strstr(*row, " |");
    cr_assert(end && strncmp(*row, "| ", 2) == 0, "a row lacks a cell");
    const char *cell = *row + 2;
    *end = '\0';
    *row = end + 1;
    size_t i = 0;
    while (i < count && !(names[i] && strcmp(names[i], cell) == 0))
        i++;
    cr_assert_lt(i, count, "the table has '%s', which is unknown here", cell);
    return i;
}

Test(condition, the_verdicts_are_those_of_the_manual)
{
    char *text = strstr(scratch_read(SOURCE_DIR "/docs/failures.md", NULL), "| condition | open |");
    cr_assert_not_null(text, "docs/failures.md has no table of conditions and actions");
    char *row = strsep(&text, "\n") + strlen("| condition ");
    job_action columns[ACTION_COUNT];
    for (size_t i = 0; i < ACTION_COUNT; i++)
        columns[i] = (job_action)take_cell(&row, actions, ACTION_COUNT);
    cr_assert_str_eq(row, "|", "the table has more columns than there are actions");
    strsep(&text, "\n"); /* the rule under the heading */

    int seen[CONDITION_COUNT][ACTION_COUNT] = {0};
    while ((row = strsep(&text, "\n")) && *row == '|') {
        condition_kind kind = (condition_kind)take_cell(&row, conditions, CONDITION_COUNT);
        for (size_t i = 0; i < ACTION_COUNT; i++) {
            verdict expected = (verdict)take_cell(&row, verdicts, COUNT_OF(verdicts));
            cr_expect_eq(condition_verdict(kind, columns[i]), expected,
                         "%s, %s: the manual says '%s'", conditions[kind], actions[columns[i]],
                         verdicts[expected]);
            seen[kind][columns[i]]++;
        }
    }
    for (int kind = 0; kind < CONDITION_COUNT; kind++)
        for (int action = 0; action < ACTION_COUNT; action++)
            cr_assert_eq(seen[kind][action], 1, "condition %d and action %d have %d cells", kind,
                         action, seen[kind][action]);
}
