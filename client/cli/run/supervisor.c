#include "client/cli/run/supervisor.h"

#include "base/clock.h"
#include "client/cli/arguments/options.h"
#include "client/cli/run/child.h"
#include "client/cli/support/path.h"

#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define SECOND_US ((uint64_t)1000000)
#define LAST_WORDS_US SECOND_US     /* for the others to say what a failure did to them */
#define SAVING_US (600 * SECOND_US) /* for a server to load or save its data directory */
#define STARTING_US (60 * SECOND_US)
#define KILLING_US (10 * SECOND_US)
#define FOREVER UINT64_MAX
#define MAX_SERVER_WORDS 128

typedef struct supervisor {
    const plan *plan;
    child *children; /* the workers, then the servers */
    child *servers, *end;
    int ports[PLAN_MAX_SERVERS];
    struct pollfd *fds;
    int exits_fd, stop_fd; /* signalfds; the second is never read, so that it stays readable */
    bool stopping;         /* a signal has asked for it */
    bool failed;           /* in this attempt */
    int strays;
} supervisor;

PRINTF_LIKE(1, 2) static void say(const char *format, ...)
{
    char line[FAULT_MESSAGE_BYTES + 32] = "gradkv run: ";
    size_t len = strlen(line);
    va_list args;
    va_start(args, format);
    vsnprintf(line + len, sizeof line - len - 1, format, args);
    va_end(args);
    text_append(line, sizeof line, "\n");
    console_write(STDERR_FILENO, line, strlen(line));
}

static bool is_pending(int signal)
{
    sigset_t pending;
    return sigpending(&pending) == 0 && sigismember(&pending, signal) == 1;
}

static bool any_running(const child *first, const child *end)
{
    for (const child *c = first; c < end; c++)
        if (c->pid)
            return true;
    return false;
}

static void note_exit(supervisor *s, child *c, int status)
{
    pid_t pid = c->pid;
    c->pid = 0;
    relay_pump(&c->out);
    relay_pump(&c->err);

    bool is_server = c >= s->servers;
    bool expected = is_server ? c->told_to_stop && (status == 0 || s->stopping)
                              : c->told_to_stop || status == 0;
    if (expected)
        return;
    s->failed |= is_server || !s->plan->elastic || !any_running(s->children, s->servers);
    if (WIFSIGNALED(status))
        say("%s (pid %d) was killed by signal %d (%s)", c->name, pid, WTERMSIG(status),
            strsignal(WTERMSIG(status)));
    else
        say("%s (pid %d) exited with status %d", c->name, pid, WEXITSTATUS(status));
    if (!s->plan->show_err && lseek(c->log, 0, SEEK_END) > 0) {
        say("%s/log ends with:", c->dir);
        child_show_log(c);
    }
}

static void reap(supervisor *s)
{
    struct signalfd_siginfo info;
    while (read(s->exits_fd, &info, sizeof info) > 0) {
    }
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        for (child *c = s->children; c < s->end; c++)
            if (c->pid == pid)
                note_exit(s, c, status);
}

/* Waits for something to happen, and deals with it. False once the deadline has passed. */
static bool turn(supervisor *s, uint64_t deadline_us)
{
    uint64_t now_us = clock_now_us();
    if (now_us >= deadline_us)
        return false;
    struct pollfd *fd = s->fds;
    *fd++ = (struct pollfd){s->exits_fd, POLLIN};
    *fd++ = (struct pollfd){s->stopping ? -1 : s->stop_fd, POLLIN};
    for (const child *c = s->children; c < s->end; c++) {
        *fd++ = (struct pollfd){c->out.source, POLLIN};
        *fd++ = (struct pollfd){c->err.source, POLLIN};
    }
    /* Once stopping, only the timeout brings SIGNAL_HURRY to light. */
    uint64_t wait_ms = min_u64(ceil_div(deadline_us - now_us, 1000), s->stopping ? 50 : INT_MAX);
    poll(s->fds, (nfds_t)(fd - s->fds), (int)wait_ms);

    s->stopping |= s->fds[1].revents != 0;
    fd = s->fds + 2;
    for (child *c = s->children; c < s->end; c++, fd += 2) {
        if (fd[0].revents)
            relay_pump(&c->out);
        if (fd[1].revents)
            relay_pump(&c->err);
    }
    if (s->fds[0].revents)
        reap(s);
    return true;
}

static void stop_children(supervisor *s, child *first, child *end, int signal, uint64_t grace_us)
{
    for (child *c = first; c < end; c++)
        child_signal(c, signal);
    uint64_t deadline_us = clock_now_us() + grace_us;
    while (any_running(first, end) && !is_pending(SIGNAL_HURRY) && turn(s, deadline_us)) {
    }
    for (child *c = first; c < end; c++) {
        if (c->pid && !is_pending(SIGNAL_HURRY))
            say("%s did not stop within %s, so it is killed", c->name,
                text_duration(grace_us).text);
        child_signal(c, SIGKILL);
    }
    deadline_us = clock_now_us() + KILLING_US;
    while (any_running(first, end) && turn(s, deadline_us)) {
    }
}

static void kill_if_stray(const process_ids *ids, void *arg)
{
    supervisor *s = arg;
    if (ids->parent != getpid())
        return;
    for (const child *c = s->servers; c < s->end; c++)
        if (c->pid == ids->pid)
            return;
    s->strays += kill(ids->pid, SIGKILL) == 0;
}

static bool workers_have_writers(const supervisor *s)
{
    for (const child *c = s->children; c < s->servers; c++)
        if (c->out.source >= 0 || c->err.source >= 0)
            return true;
    return false;
}

/* What the workers started has become ours. Killing one generation hands us the next. */
static void stop_workers(supervisor *s)
{
    uint64_t grace_us = any_running(s->children, s->servers) ? s->plan->settings->grace_us : 0;
    uint64_t deadline_us = clock_now_us() + max_u64(grace_us, LAST_WORDS_US);
    stop_children(s, s->children, s->servers, is_pending(SIGINT) ? SIGINT : SIGTERM, grace_us);

    /* A wrapper script dies at once, but the program in it is owed the same grace. */
    while (workers_have_writers(s) && !is_pending(SIGNAL_HURRY) && turn(s, deadline_us)) {
    }
    deadline_us = clock_now_us() + KILLING_US;
    do {
        s->strays = 0;
        each_process(kill_if_stray, s);
    } while (s->strays > 0 && turn(s, min_u64(deadline_us, clock_now_us() + SECOND_US / 20)));
    reap(s);
}

static gkv_status launch_server(supervisor *s, int index, fault *err)
{
    const plan *p = s->plan;
    char listen[sizeof p->first_host + 8], dir[PATH_MAX], extra[4096] = "";
    snprintf(listen, sizeof listen, "%s:%d", p->first_host, s->ports[index]);
    const char *argv[MAX_SERVER_WORDS] = {"gradkvd", "--listen", listen}, **at = argv + 3;
    if (p->settings->data_dir) {
        snprintf(dir, sizeof dir, "%s/server-%d", p->settings->data_dir, index);
        TRY(path_make_folders(dir, err));
        *at++ = "--data-dir";
        *at++ = dir;
    }
    const char *log = options_find(p->call, "log"), *keys = options_find(p->call, "key_file");
    *at++ = "--log";
    *at++ = log ? log : p->settings->log_dir ? "info" : "warn";
    if (keys) {
        *at++ = "--keys";
        *at++ = keys;
    }
    if (p->insecure)
        *at++ = "--insecure";

    const char *flags = p->settings->server_flags ? p->settings->server_flags : "";
    text_copy(extra, sizeof extra, flags);
    for (char *rest = extra, *word; (word = strsep(&rest, " \t\n"));) {
        if (at == argv + MAX_SERVER_WORDS - 1 || strlen(flags) >= sizeof extra)
            return fault_set(err, GKV_E_INVALID, "--server-flags is too long: use --config in it");
        if (*word)
            *at++ = word;
    }
    return child_start(&s->servers[index], (char *const *)argv, false, err);
}

/* Reads a server's standard output up to "listening on HOST:PORT". Returns the port, or 0. */
static int read_port(supervisor *s, int source, uint64_t deadline_us)
{
    char line[256] = "";
    for (size_t len = 0; clock_now_us() < deadline_us;) {
        if (read(source, line + len, 1) != 1) {
            if (s->stopping || s->failed)
                break;
            turn(s, clock_now_us() + SECOND_US / 500);
        } else if (line[len] != '\n' && len + 2 < sizeof line) {
            line[++len] = '\0';
        } else if (strstr(line, "listening on ") == line && strchr(line, ':')) {
            return (int)strtol(strrchr(line, ':') + 1, NULL, 10);
        } else {
            len = 0;
        }
    }
    return 0;
}

static gkv_status start_server(supervisor *s, int index, fault *err)
{
    child *c = &s->servers[index];
    TRY(launch_server(s, index, err));
    uint64_t patience_us = s->plan->settings->data_dir ? SAVING_US : STARTING_US;
    int source = c->out.source;
    c->out.source = -1; /* the line is for us, so the relay must not have it */
    int port = read_port(s, source, clock_now_us() + patience_us);
    c->out.source = source;
    if (port > 0)
        s->ports[index] = port;
    else if (!s->stopping && !s->failed)
        return fault_set(err, GKV_E_TIMEOUT, "%s did not listen within %s", c->name,
                         text_duration(patience_us).text);
    return GKV_OK;
}

static gkv_status run_attempt(supervisor *s, int attempt, fault *err)
{
    const plan *p = s->plan;
    s->failed = false;
    for (int i = 0; s->servers + i < s->end && !s->failed && !s->stopping; i++)
        if (!s->servers[i].pid)
            TRY(start_server(s, i, err));
    if (s->failed || s->stopping)
        return GKV_OK;

    TRY(plan_export_attempt(p, s->ports, attempt, err));
    for (int i = 0; i < p->workers; i++) {
        plan_export_worker(p, i);
        TRY(child_start(&s->children[i], p->call->operands, p->ranks[i] == 0, err));
    }
    while (any_running(s->children, s->servers) && !s->failed && !s->stopping)
        turn(s, FOREVER);
    uint64_t deadline_us = clock_now_us() + LAST_WORDS_US;
    while (any_running(s->children, s->servers) && !s->stopping && turn(s, deadline_us)) {
    }
    return GKV_OK;
}

static gkv_status run_attempts(supervisor *s, fault *err)
{
    int restarts = (int)s->plan->settings->max_restarts;
    for (int attempt = 0;; attempt++) {
        gkv_status status = run_attempt(s, attempt, err);
        stop_workers(s);
        if (status != GKV_OK || !s->failed || s->stopping || attempt == restarts)
            return status;
        say("starting again (restart %d of %d)", attempt + 1, restarts);
    }
}

static gkv_status add_child(supervisor *s, bool is_server, int number, fault *err)
{
    const plan *p = s->plan;
    child *c = s->end++;
    TRY(child_init(c, is_server ? "server" : "rank", number, p->log_dir, err));
    c->out.console = c->err.console = p->show_err ? STDERR_FILENO : -1;
    if (p->prefix_err)
        snprintf(c->err.prefix, sizeof c->err.prefix, "[%s%d] ", is_server ? "server " : "",
                 number);
    if (is_server || p->prefix_out)
        text_copy(c->out.prefix, sizeof c->out.prefix, c->err.prefix);
    if (!is_server) {
        c->out.console = p->show_out ? STDOUT_FILENO : -1;
        c->out.raw = !p->prefix_out && p->workers == 1;
    }
    return GKV_OK;
}

static gkv_status prepare(supervisor *s, const sigset_t *stop_signals, fault *err)
{
    const plan *p = s->plan;
    int servers = p->hosts_servers ? p->servers : 0;
    size_t count = (size_t)p->workers + (size_t)servers;
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur < 3 * count + 64) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }

    sigset_t exits, stops = *stop_signals;
    sigemptyset(&exits);
    sigaddset(&exits, SIGCHLD);
    sigaddset(&stops, SIGNAL_HURRY);
    s->exits_fd = signalfd(-1, &exits, SFD_NONBLOCK | SFD_CLOEXEC);
    s->stop_fd = signalfd(-1, &stops, SFD_NONBLOCK | SFD_CLOEXEC);
    if (s->exits_fd < 0 || s->stop_fd < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) != 0)
        return fault_errno(err, "cannot watch over processes");
    console_set_alarm(s->stop_fd);

    s->children = s->servers = s->end = calloc(count, sizeof *s->children);
    s->fds = calloc(2 + 2 * count, sizeof *s->fds);
    if (!s->children || !s->fds)
        return fault_no_memory(err);
    for (int i = 0; i < p->workers; i++)
        TRY(add_child(s, false, p->ranks[i], err));
    s->servers = s->end;
    for (int i = 0; i < servers; i++)
        TRY(add_child(s, true, i, err));
    for (int i = 0; i < p->servers; i++)
        s->ports[i] = plan_server_port(p, i);
    return GKV_OK;
}

int supervise(const plan *p, const sigset_t *stop_signals)
{
    supervisor s = {.plan = p};
    fault err;
    gkv_status status = prepare(&s, stop_signals, &err);
    if (status == GKV_OK) {
        status = run_attempts(&s, &err);
        stop_children(
            &s, s.servers, s.end, SIGTERM,
            max_u64(p->settings->grace_us, p->settings->data_dir ? SAVING_US : KILLING_US));
    }
    if (status != GKV_OK)
        say("%s", err.message);
    for (child *c = s.children; c != s.end; c++)
        child_fini(c);
    free(s.children);
    free(s.fds);
    return status == GKV_OK && !s.failed && !s.stopping ? EXIT_SUCCESS : EXIT_FAILURE;
}
