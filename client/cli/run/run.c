/* `gradkv run`: its flags, and the process that the user sees.
 *
 * That process only forks a supervisor and passes signals on. Being two, either can clean up after
 * the other when it is killed outright. */
#include "client/cli/arguments/options.h"
#include "client/cli/run/child.h"
#include "client/cli/run/supervisor.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *prefix_name(int index)
{
    static const char *const names[] = {"auto", "always", "never"};
    return NAME_AT(names, index);
}

#define AT(member) offsetof(run_settings, member)

// clang-format off
static const flag flags[] = {
    {'n', "WORKERS", {"workers", OPTION_INT, AT(workers), NULL, "how many workers to start", 1,
                      GKV_MAX_RANKS}},
    {'s', "SERVERS", {"local_servers", OPTION_INT, AT(local_servers), NULL,
                      "how many servers to start; 1 if needed", 0, PLAN_MAX_SERVERS}},
    {0, "MODE", {"mode", OPTION_CHOICE, AT(mode), NULL, "ps, hybrid, or allreduce, with no servers",
                 .choice = options_mode_name}},
    {0, "DIR", {"log_dir", OPTION_TEXT, AT(log_dir), NULL, "write output to DIR/rank-N/log"}},
    {0, "DIR", {"data_dir", OPTION_TEXT, AT(data_dir), NULL, "where checkpoints are kept"}},
    {0, "K", {"max_restarts", OPTION_INT, AT(max_restarts), "0",
              "how often to start again after a failure", 0, 1e6}},
    {0, "FILE", {"rank_table", OPTION_TEXT, AT(rank_table), NULL, "take the ranks from this table"}},
    {0, "ID", {"server_id", OPTION_TEXT, AT(server_id), NULL, "which host of the table this is"}},
    {0, "FLAGS", {"server_flags", OPTION_TEXT, AT(server_flags), NULL,
                  "for each gradkvd, such as '--threads 4'"}},
    {0, "WHEN", {"prefix", OPTION_CHOICE, AT(prefix), "auto",
                 "start lines with [RANK]: auto, always or never", .choice = prefix_name}},
    {0, "TIME", {"grace", OPTION_TIME, AT(grace_us), "5s",
                 "between asking a worker to stop and killing it", 0, 86400}},
};
// clang-format on

static sigset_t stop_signals(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGTERM);
    sigaddset(&set, SIGQUIT);
    sigaddset(&set, SIGPIPE); /* the reader of our output has gone */
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* not by nohup */
        sigaddset(&set, SIGHUP);
    return set;
}

static void kill_if_in_session(const process_ids *ids, void *session)
{
    if (ids->session == *(pid_t *)session)
        kill(ids->pid, SIGKILL);
}

/* Returns the signal that stopped the run, or 0. A second Ctrl-C cuts the grace short. */
static int forward_signals(pid_t supervisor, const sigset_t *blocked, int *status)
{
    int stopped_by = 0;
    while (waitpid(supervisor, status, WNOHANG) == 0) {
        int signal = sigwaitinfo(blocked, NULL);
        if (signal <= 0 || signal == SIGCHLD || signal == SIGNAL_HURRY)
            continue;
        kill(supervisor, stopped_by && signal == SIGINT ? SIGNAL_HURRY : signal);
        stopped_by = stopped_by ? stopped_by : signal;
    }
    return stopped_by;
}

/* Returns in both processes, each with its exit status. */
static gkv_status launch(const plan *p, int *exit_status, fault *err)
{
    sigset_t stops = stop_signals(), blocked = stops;
    sigaddset(&blocked, SIGCHLD);
    sigaddset(&blocked, SIGNAL_HURRY);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &blocked, NULL);

    pid_t front = getpid(), supervisor = fork();
    if (supervisor < 0)
        return fault_errno(err, "cannot start a process");
    if (supervisor == 0) {
        /* In a session of its own, a signal to our process group reaches it once, through us. */
        setsid();
        prctl(PR_SET_PDEATHSIG, SIGNAL_HURRY);
        *exit_status = getppid() == front ? supervise(p, &stops) : EXIT_FAILURE;
        return GKV_OK;
    }

    int status = 0, stopped_by = forward_signals(supervisor, &blocked, &status);
    if (WIFSIGNALED(status)) {
        each_process(kill_if_in_session, &supervisor);
        return fault_set(err, GKV_E_LOST, "the supervisor was killed by signal %d",
                         WTERMSIG(status));
    }
    *exit_status = WEXITSTATUS(status);
    if (stopped_by) { /* a shell ends its loop only if we die of the signal */
        signal(stopped_by, SIG_DFL);
        raise(stopped_by);
        sigprocmask(SIG_UNBLOCK, &stops, NULL);
    }
    return GKV_OK;
}

static gkv_status run(invocation *call, fault *err)
{
    plan p;
    gkv_status status = plan_make(&p, call, err);
    if (status == GKV_OK)
        status = launch(&p, &call->exit_status, err);
    plan_fini(&p);
    return status;
}

const command command_run = {
    .name = "run",
    .operands = "-- PROGRAM...",
    .summary = "start this host's servers and workers, and watch them",
    .help = "Starts the servers, then the workers, which get their rank, the servers, --job\n"
            "and every -o as GRADKV_* variables. When one process fails, or on Ctrl-C, it\n"
            "stops them all, with whatever they started.\n"
            "\n"
            "Lines of output start with [RANK]. Standard output is left as it is if there is\n"
            "one worker, or if the program has --json among its arguments.\n"
            "\n"
            "Examples:\n"
            "  gradkv run -n 4 -s 2 -- python train.py\n"
            "  gradkv run -n 4 --mode allreduce -o codec=bf16 -- ./train\n"
            "  gradkv run --rank-table hccl.json --server-id node1 --servers ps1 -- ./train\n",
    .min_operands = 1,
    .max_operands = SIZE_MAX,
    .takes_program = true,
    FLAGS(run_settings, flags),
    .run = run,
};
