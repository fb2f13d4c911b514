#include "tests/support/process.h"

#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <criterion/criterion.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#if UNDER_ASAN
#include <sanitizer/lsan_interface.h>
#endif

static process *children;
static bool forked, exiting;

bool process_in_test_body(void)
{
    return criterion_current_test && !forked && !exiting && gettid() == getpid();
}

static void end_children(void)
{
    exiting = true;
    for (process *p = children; p; p = p->next) {
        if (p->must_stop_cleanly && !p->ended) {
            process_stop(p);
        } else if (process_running(p)) {
            process_signal(p, SIGKILL);
            process_wait(p);
        }
    }
}

static void redirect(int fd, const char *path, int flags)
{
    int opened = open(path, flags);
    CHECK(opened >= 0 && dup2(opened, fd) == fd);
    close(opened);
}

static void become_child(const process *p, pid_t parent)
{
    forked = true;
    children = NULL;
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
        _exit(127);

    /* Whatever the test program ignores or blocks would hide a fault in the child. */
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    static const int signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGPIPE, SIGTERM};
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        signal(signals[i], SIG_DFL);

    redirect(STDIN_FILENO, "/dev/null", O_RDONLY);
    redirect(STDOUT_FILENO, p->out_path, O_WRONLY | O_APPEND);
    redirect(STDERR_FILENO, p->err_path, O_WRONLY | O_APPEND);
}

process *process_fork(const char *name)
{
    static int count;
    if (count++ == 0)
        atexit(end_children);
    pid_t parent = getpid();
    process *p = scratch_alloc(sizeof *p);
    p->name = scratch_text("%s", name);
    p->out_path = scratch_write(scratch_text(".%d-%d.out", parent, count), "");
    p->err_path = scratch_write(scratch_text(".%d-%d.err", parent, count), "");

    fflush(NULL);
    p->pid = fork();
    CHECK_THAT(p->pid >= 0, "fork: %s", strerror(errno));
    if (p->pid == 0) {
        become_child(p, parent);
        return NULL;
    }
    p->next = children;
    children = p;
    return p;
}

void process_exit(int status)
{
    fflush(NULL);
#if UNDER_ASAN
    __lsan_do_leak_check();
#endif
    _exit(status);
}

process *process_start(const char *const *argv)
{
    process *p = process_fork(argv[0]);
    if (p)
        return p;
    close_range(3, ~0U, 0);
    execvp(argv[0], (char *const *)argv);
    fprintf(stderr, "cannot run %s: %s\n", argv[0], strerror(errno));
    _exit(127);
}

static void reap(process *p, int flags)
{
    int status;
    if (p->ended || TEMP_FAILURE_RETRY(waitpid(p->pid, &status, flags)) != p->pid)
        return;
    p->ended = true;
    p->status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    p->out = process_out(p);
    p->err = process_err(p);
    /* A sanitizer's status is 1, which a test may expect for reasons of its own. */
    CHECK_THAT(!strstr(p->err, "Sanitizer:") && !strstr(p->err, ": runtime error: "),
               "a sanitizer objects to %s:\n%s", p->name, p->err);
}

bool process_running(process *p)
{
    reap(p, WNOHANG);
    return !p->ended;
}

process *process_wait(process *p)
{
    reap(p, 0);
    return p;
}

process *process_expect(process *p, int status)
{
    process_wait(p);
    CHECK_THAT(p->status == status, "%s ended with %d, not %d:\n%s%s", p->name, p->status, status,
               p->err, p->out);
    return p;
}

const char *process_run_ok(const char *const *argv)
{
    return process_expect(process_start(argv), 0)->out;
}

bool program_is_installed(const char *name)
{
    return RUN("sh", "-c", "command -v \"$0\"", name)->status == 0;
}

void process_signal(process *p, int signal)
{
    if (!p->ended)
        kill(p->pid, signal);
}

void process_freeze(process *p)
{
    siginfo_t info;
    process_signal(p, SIGSTOP);
    CHECK(waitid(P_PID, (id_t)p->pid, &info, WSTOPPED | WEXITED | WNOWAIT) == 0);
    CHECK_THAT(info.si_code == CLD_STOPPED, "%s has ended:\n%s", p->name, process_err(p));
}

void process_thaw(process *p)
{
    process_signal(p, SIGCONT);
}

void process_kill(process *p)
{
    process_signal(p, SIGKILL);
    process_expect(p, 128 + SIGKILL);
}

void process_stop(process *p)
{
    process_thaw(p);
    process_signal(p, SIGTERM);
    AWAIT(!process_running(p));
    process_expect(p, 0);
}

const char *process_out(const process *p)
{
    return scratch_read(p->out_path, NULL);
}

const char *process_err(const process *p)
{
    return scratch_read(p->err_path, NULL);
}

static const char *rest_of_line(const char *output, const char *text)
{
    const char *start = strstr(output, text);
    const char *end = start ? strchr(start + strlen(text), '\n') : NULL;
    if (!end)
        return NULL;
    start += strlen(text);
    return scratch_text("%.*s", (int)(end - start), start);
}

const char *process_await_line(process *p, const char *text)
{
    for (uint64_t start_us = clock_now_us();;) {
        bool running = process_running(p);
        const char *out = process_out(p), *err = process_err(p);
        const char *rest = rest_of_line(out, text);
        rest = rest ? rest : rest_of_line(err, text);
        if (rest)
            return rest;
        const char *wish =
            scratch_text("\"%s\" from %s, which wrote:\n%s%s", text, p->name, err, out);
        CHECK_THAT(running, "status %d came in place of %s", p->status, wish);
        await_pause(__FILE__, __LINE__, wish, start_us);
    }
}

int process_descriptors(pid_t pid)
{
    DIR *dir = opendir(scratch_text("/proc/%d/fd", pid));
    CHECK_THAT(dir, "process %d: %s", pid, strerror(errno));
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(dir));)
        count += entry->d_name[0] != '.';
    closedir(dir);
    return count;
}

uint64_t process_resident_bytes(pid_t pid)
{
    const char *kib =
        rest_of_line(scratch_read(scratch_text("/proc/%d/status", pid), NULL), "VmRSS:");
    CHECK_THAT(kib, "process %d has ended", pid);
    return strtoull(kib, NULL, 10) * KIB;
}
