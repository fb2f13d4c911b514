#include "tests/support/support.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void enter_scratch(void)
{
    cr_assert_eq(chdir(scratch_dir()), 0);
}

TestSuite(run, .init = enter_scratch, .timeout = 60);

#define SHELL "--", "sh", "-c"
#define TABLE(name) (SOURCE_DIR "/tests/data/rank-tables/" name ".json")

static size_t occurrences(const char *text, const char *part)
{
    size_t count = 0;
    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}

/* The last living process that inherited this test's mark and has `word` among its variables or
 * arguments, or 0. */
static pid_t find_marked(const char *word)
{
    const char *script =
        "for p in $(grep -lsa \"MARK=$1\" /proc/[0-9]*/environ); do "
        "grep -qsa -- \"$2\" $p ${p%/*}/cmdline && echo ${p#/proc/}; done | tail -1";
    return (pid_t)strtol(RUN("sh", "-c", script, "sh", scratch_dir(), word)->out, NULL, 10);
}

static void kill_marked(const char *word)
{
    pid_t pid = find_marked(word);
    cr_assert_gt(pid, 0, "no process has %s", word);
    kill(pid, SIGKILL);
}

#define START_MARKED(...)                                                                          \
    process_start(ARGV("env", scratch_text("MARK=%s", scratch_dir()), GRADKV, "run", __VA_ARGS__))

Test(run, workers_get_their_place_and_the_options)
{
    const char *out =
        RUN_OK(GRADKV, "run", "-n", "2", "-s", "3", "--job", "a b", "-o", "pull-codec=bf16", SHELL,
               ("echo $GRADKV_RANK/$GRADKV_SIZE $RANK/$WORLD_SIZE $GRADKV_JOB $GRADKV_PULL_CODEC; "
                "printf $GRADKV_SERVERS"));
    CHECK_CONTAINS(out, "[0] 0/2 0/2 a b bf16\n");
    CHECK_CONTAINS(out, "[1] 1/2 1/2 a b bf16\n");
    cr_assert_eq(occurrences(out, "127.0.0.1:"), 6, "%s", out);
    cr_assert_eq(occurrences(out, "\n"), 4, "%s", out);
}

Test(run, servers_start_only_when_needed)
{
    const char *show = "echo $GRADKV_MODE/$GRADKV_SERVERS/$GRADKV_DATA_DIR";
    CHECK_CONTAINS(RUN_OK(GRADKV, "run", "-n", "1", SHELL, show), "/127.0.0.1:");
    cr_assert_str_eq(RUN_OK(GRADKV, "run", "-n1", "--servers", "127.0.0.1:1", SHELL, show),
                     "/127.0.0.1:1/\n");
    cr_assert_str_eq(
        RUN_OK(GRADKV, "run", "-n1", "-s2", "--mode", "allreduce", "--data-dir", "d", SHELL, show),
        "allreduce//d\n");
}

Test(run, one_program_gives_one_answer_in_both_modes)
{
    const char *ps = RUN_OK(GRADKV, "run", "-n", "4", "-s", "2", MINIMAL);
    const char *allreduce = RUN_OK(GRADKV, "run", "-n", "4", "--mode", "allreduce", MINIMAL);
    cr_assert_eq(occurrences(ps, "w = (1.50, 15.00)\n"), 4, "%s", ps);
    cr_assert_eq(occurrences(allreduce, "w = (1.50, 15.00)\n"), 4, "%s", allreduce);
}

Test(run, long_lines_of_different_ranks_do_not_mix)
{
    const char *out = RUN_OK(GRADKV, "run", "-n2", "-s0", SHELL,
                             "head -c 300000 /dev/zero | tr '\\0' $GRADKV_RANK");
    cr_assert_eq(strlen(out), 2 * (4 + 300000 + 1));
    for (const char *line = out; *line; line += 4 + 300000 + 1)
        cr_assert_eq(strspn(line + 4, line[1] == '0' ? "0" : "1"), 300000);
}

Test(run, logs_hold_each_ranks_output_and_environment)
{
    process *p = RUN(GRADKV, "run", "-n2", "--log-dir", "a/b", SHELL,
                     "echo out $RANK; echo err $RANK >&2; exit $RANK");
    cr_assert(p->status == 1 && !*p->out);
    CHECK_CONTAINS(scratch_read("a/b/rank-0/log", NULL), "out 0\n");
    CHECK_CONTAINS(scratch_read("a/b/rank-1/env.log", NULL), "\nGRADKV_RANK=1\n");
    cr_assert_eq(access("a/b/server-0/log", R_OK), 0);
    CHECK_CONTAINS(p->err, "a/b/rank-1/log ends with:");
    CHECK_CONTAINS(p->err, "err 1\n");
}

/* Each worker leaves a child in its group, and an orphan in a session of its own. */
#define SPAWN "sleep 600 & (setsid sleep 600 &); touch ready-$RANK; "
#define ALL_READY "until [ -e ready-0 -a -e ready-1 ]; do sleep 0.01; done; "

Test(run, a_failure_stops_everything_and_is_named)
{
    process *p = START_MARKED("-n2", "--grace", "100ms", SHELL,
                              ("trap '' TERM; " SPAWN ALL_READY "[ $RANK = 1 ] && exit 3; wait"));
    process_expect(p, 1);
    CHECK_CONTAINS(p->err, "rank 1 (pid ");
    CHECK_CONTAINS(p->err, "exited with status 3");
    CHECK_CONTAINS(p->err, "rank 0 did not stop within 100 ms");
    cr_assert_eq(find_marked(""), 0);
}

Test(run, the_others_get_to_report_a_failure)
{
    process *p = START_MARKED("-n2", "--", "gradkv", "bench", "-n", "1000");
    process_await_line(p, "wrong");
    kill_marked("GRADKV_RANK=1");
    process_expect(p, 1);
    CHECK_CONTAINS(p->err, "was killed by signal 9");
    CHECK_CONTAINS(p->err, "[0] gradkv bench: ");
}

Test(run, under_continue_the_last_worker_decides)
{
    const char *script =
        "[ $RANK = 1 ] && exit 3; until [ -e told-$0 ]; do sleep 0.01; done; exit $0";
    for (int status = 0; status < 2; status++) {
        process *p = process_start(ARGV(GRADKV, "run", "-n2", "-oon_loss=continue", SHELL, script,
                                        scratch_text("%d", status)));
        process_await_line(p, "exited with status 3");
        scratch_write(scratch_text("told-%d", status), "");
        process_expect(p, status);
    }
}

Test(run, success_leaves_nothing_behind)
{
    process_expect(START_MARKED("-n2", SHELL, SPAWN), 0);
    cr_assert_eq(find_marked(""), 0);
}

static void end_by_signal(int signal)
{
    process *p = START_MARKED("-n2", "--grace", "100ms", SHELL, (SPAWN ALL_READY "echo up; wait"));
    process_await_line(p, "up");
    cr_assert_neq(find_marked("--listen"), 0);
    process_signal(p, signal);
    process_expect(p, 128 + signal);
}

Test(run, ctrl_c_leaves_nothing_behind)
{
    end_by_signal(SIGINT);
    cr_assert_eq(find_marked(""), 0);
}

Test(run, sigterm_leaves_nothing_behind)
{
    end_by_signal(SIGTERM);
    cr_assert_eq(find_marked(""), 0);
}

Test(run, sigkill_leaves_nothing_behind)
{
    end_by_signal(SIGKILL);
    AWAIT(find_marked("") == 0);
}

Test(run, a_killed_supervisor_leaves_nothing_behind)
{
    process *p = START_MARKED("-n2", SHELL, "sleep 600 & echo parent $PPID; wait");
    pid_t supervisor = (pid_t)strtol(process_await_line(p, "parent "), NULL, 10);
    cr_assert_gt(supervisor, 1);
    kill(supervisor, SIGKILL);
    process_expect(p, 1);
    AWAIT(find_marked("") == 0);
}

Test(run, ends_when_its_reader_does)
{
    RUN_OK("sh", "-c", "MARK=$1 \"$0\" run -n2 yes | head -1", GRADKV, scratch_dir());
    cr_assert_eq(find_marked(""), 0);
}

Test(run, restarts_workers_with_a_new_run_id_up_to_the_limit)
{
    const char *script = "echo $GRADKV_RUN_ID; [ $GRADKV_RESTART_COUNT = 2 ]";
    const char *out = RUN_OK(GRADKV, "run", "-n1", "--max-restarts", "5", SHELL, script);
    char ids[3][32];
    cr_assert_eq(occurrences(out, "\n"), 3);
    cr_assert_eq(sscanf(out, "%31s %31s %31s", ids[0], ids[1], ids[2]), 3);
    cr_assert(strcmp(ids[0], ids[1]) != 0 && strcmp(ids[1], ids[2]) != 0);

    process *p = RUN(GRADKV, "run", "-n1", "--max-restarts", "1", SHELL, script);
    cr_assert(p->status == 1 && occurrences(p->out, "\n") == 2);
}

Test(run, passes_on_a_run_id_that_is_given)
{
    cr_assert_str_eq(
        RUN_OK(GRADKV, "run", "-n1", "-o", "run_id=mine", SHELL, "echo $GRADKV_RUN_ID"), "mine\n");
}

Test(run, restarts_a_dead_server_on_its_port)
{
    process *p = START_MARKED(
        "-n2", "-s2", "--max-restarts", "1", SHELL,
        ("[ $GRADKV_RESTART_COUNT = 0 ] && echo first $GRADKV_SERVERS && exec sleep 600; "
         "echo again $GRADKV_SERVERS; exec \"$0\""),
        MINIMAL);
    const char *servers = process_await_line(p, "first ");
    kill_marked("--listen");
    process_expect(p, 0);
    CHECK_CONTAINS(p->out, scratch_text("again %s\n", servers));
    cr_assert_eq(occurrences(p->out, "w = (0.50, 5.00)"), 2);
    CHECK_CONTAINS(p->err, "starting again (restart 1 of 1)");
}

Test(run, a_rank_table_starts_this_hosts_ranks_with_logs)
{
    const char *out =
        RUN_OK(GRADKV, "run", "--rank-table", TABLE("v1.0"), "--server-id", "127.0.0.2", SHELL,
               "echo $RANK_ID/$RANK_SIZE device $DEVICE_ID/$DEVICE_NUM $GRADKV_ROOT");
    CHECK_CONTAINS(out, "[0] 0/3 device 6/2 127.0.0.2:");
    CHECK_CONTAINS(out, "[1] 1/3 device 7/2 127.0.0.2:");
    CHECK_CONTAINS(scratch_read("gradkv-logs/rank-1/log", NULL), "1/3 device 7/2");
    CHECK_CONTAINS(scratch_read("gradkv-logs/rank-1/env.log", NULL), "\nRANK_TABLE_FILE=/");
    cr_assert_neq(access("gradkv-logs/rank-2", F_OK), 0);
}

Test(run, the_hosts_of_a_rank_table_find_each_other)
{
    /* The run id and the port come from the table, so this test's must be its own. */
    const char *table = scratch_write(
        "table.json", RUN_OK("sed", scratch_text("s/node-b/node-%d/", getpid()), TABLE("v1.2")));
    process *b = process_start(
        ARGV(GRADKV, "run", "--rank-table", table, "--server-id", "127.0.0.3", MINIMAL));
    const char *a = RUN_OK(GRADKV, "run", "--rank-table", table, "--server-id", "node-a", MINIMAL);
    cr_assert_eq(occurrences(a, "w = (1.00, 10.00)"), 2);
    cr_assert_str_eq(process_expect(b, 0)->out, "[2] w = (1.00, 10.00)\n");
}

Test(run, mistakes_are_named)
{
    static const struct {
        const char *arguments, *message;
        int status;
    } rows[] = {
        {"true", "-n WORKERS", 2},
        {"-n2 -s1 --servers 127.0.0.1:1 true", "give one of them", 2},
        {"-n2 -s0 --mode ps true", "mode=ps needs servers", 2},
        {"-n2 -o rank=1 true", "ranks come from", 2},
        {"-n2 no-such-program", "cannot start 'no-such-program': No such file", 1},
        {"-n2 --server-flags --bogus true", "server 0 (pid", 1},
        {"-n2 --log-dir /dev/null/x true", "/dev/null/x", 1},
        {"--rank-table none.json true", "cannot open none.json", 1},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        process *p = RUN("sh", "-c", "exec \"$0\" run $1", GRADKV, rows[i].arguments);
        CHECK_CONTAINS(p->err, rows[i].message);
        cr_assert_eq(p->status, rows[i].status, "%s", rows[i].arguments);
    }
}
