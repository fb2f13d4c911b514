#include "client/cli/run/child.h"

#include "base/text.h"
#include "client/cli/support/path.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define SHOWN_LINES 10

static gkv_status create_file(const child *c, const char *name, mode_t mode, int *fd, fault *err)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", c->dir, name);
    *fd = open(path, O_RDWR | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, mode);
    return *fd >= 0 ? GKV_OK : fault_errno(err, "cannot create %s", path);
}

gkv_status child_init(child *c, const char *kind, int number, const char *log_dir, fault *err)
{
    *c = (child){.log = -1, .out.source = -1, .err.source = -1};
    snprintf(c->name, sizeof c->name, "%s %d", kind, number);
    if (log_dir) {
        if (asprintf(&c->dir, "%s/%s-%d", log_dir, kind, number) < 0) {
            c->dir = NULL;
            return fault_no_memory(err);
        }
        TRY(path_make_folders(c->dir, err));
        TRY(create_file(c, "log", 0666, &c->log, err));
    }
    c->out.log = c->err.log = c->log;
    return GKV_OK;
}

void child_fini(child *c)
{
    relay_close(&c->out);
    relay_close(&c->err);
    if (c->log >= 0)
        close(c->log);
    free(c->dir);
}

/* Only its owner may read it, since environments hold secrets. */
static gkv_status record_environment(const child *c, fault *err)
{
    int fd;
    TRY(create_file(c, "env.log", 0600, &fd, err));
    gkv_status status = GKV_OK;
    for (char **variable = environ; *variable && status == GKV_OK; variable++)
        if (dprintf(fd, "%s\n", *variable) < 0)
            status = fault_errno(err, "cannot write %s/env.log", c->dir);
    close(fd);
    return status;
}

static void exec_program(char *const *argv)
{
    char path[PATH_MAX] = "";
    if (strncmp(argv[0], "gradkv", strlen("gradkv")) == 0 && !strchr(argv[0], '/') &&
        readlink("/proc/self/exe", path, sizeof path - 1) > 0) {
        strrchr(path, '/')[1] = '\0';
        text_append(path, sizeof path, "%s", argv[0]);
        execv(path, argv);
    }
    execvp(argv[0], argv);
}

enum { OUT, ERR, REPORT, PIPES }; /* REPORT carries the errno of a failed exec */

static _Noreturn void become(char *const *argv, int pipes[PIPES][2], bool keep_stdin, pid_t parent)
{
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
    if (!keep_stdin)
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(pipes[OUT][1], STDOUT_FILENO);
    dup2(pipes[ERR][1], STDERR_FILENO);
    signal(SIGINT, SIG_DFL); /* a shell ignores it for what it starts in the background */
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);

    exec_program(argv);
    int reason = errno;
    _exit(write(pipes[REPORT][1], &reason, sizeof reason) > 0 ? 127 : 126);
}

static void listen_to(relay *r, int *source)
{
    relay_close(r);
    r->source = *source;
    *source = -1;
    fcntl(r->source, F_SETFL, O_NONBLOCK);
}

static gkv_status spawn(child *c, char *const *argv, int pipes[PIPES][2], bool keep_stdin,
                        fault *err)
{
    for (int i = 0; i < PIPES; i++)
        if (pipe2(pipes[i], O_CLOEXEC) != 0)
            return fault_errno(err, "cannot start %s", c->name);
    pid_t parent = getpid(), pid = fork();
    if (pid < 0)
        return fault_errno(err, "cannot start %s", c->name);
    if (pid == 0)
        become(argv, pipes, keep_stdin, parent);

    int reason;
    close(pipes[REPORT][1]);
    pipes[REPORT][1] = -1;
    if (read(pipes[REPORT][0], &reason, sizeof reason) == sizeof reason) {
        waitpid(pid, NULL, 0);
        errno = reason;
        return fault_errno(err, "cannot start '%s'", argv[0]);
    }
    c->pid = pid;
    c->told_to_stop = false;
    listen_to(&c->out, &pipes[OUT][0]);
    listen_to(&c->err, &pipes[ERR][0]);
    return GKV_OK;
}

gkv_status child_start(child *c, char *const *argv, bool keep_stdin, fault *err)
{
    if (c->dir)
        TRY(record_environment(c, err));
    int pipes[PIPES][2] = {{-1, -1}, {-1, -1}, {-1, -1}};
    gkv_status status = spawn(c, argv, pipes, keep_stdin, err);
    for (int i = 0; i < PIPES * 2; i++)
        if (pipes[i / 2][i % 2] >= 0)
            close(pipes[i / 2][i % 2]);
    return status;
}

void child_signal(child *c, int signal)
{
    if (c->pid == 0)
        return;
    c->told_to_stop = true;
    pid_t target = getpgid(c->pid) == c->pid ? -c->pid : c->pid;
    /* In the other order, SIGCONT can cancel the stop that LeakSanitizer makes at exit. */
    kill(target, SIGCONT);
    kill(target, signal);
}

void child_show_log(const child *c)
{
    char tail[4096];
    off_t size = lseek(c->log, 0, SEEK_END);
    ssize_t len =
        pread(c->log, tail, sizeof tail, size - (off_t)min_u64((uint64_t)size, sizeof tail));
    if (len <= 0)
        return;
    ssize_t start = len - 1;
    for (int lines = 0; start > 0 && (lines += tail[start - 1] == '\n') < SHOWN_LINES;)
        start--;
    console_write(STDERR_FILENO, tail + start, (size_t)(len - start));
    if (tail[len - 1] != '\n')
        console_write(STDERR_FILENO, "\n", 1);
}

void each_process(void (*visit)(const process_ids *ids, void *arg), void *arg)
{
    DIR *proc = opendir("/proc");
    if (!proc)
        return;
    for (const struct dirent *entry; (entry = readdir(proc));) {
        char path[64], stat[512] = "";
        process_ids ids = {.pid = (pid_t)strtol(entry->d_name, NULL, 10)};
        snprintf(path, sizeof path, "/proc/%d/stat", ids.pid);
        int fd = open(path, O_RDONLY | O_CLOEXEC);
        if (fd < 0)
            continue;
        /* "PID (NAME) STATE PARENT GROUP SESSION ..." */
        char *at = read(fd, stat, sizeof stat - 1) > 0 ? strrchr(stat, ')') : NULL;
        close(fd);
        if (!at || at[2] == 'Z')
            continue;
        ids.parent = (pid_t)strtol(at + 3, &at, 10);
        ids.session = (pid_t)strtol(strchrnul(at + 1, ' '), NULL, 10);
        visit(&ids, arg);
    }
    closedir(proc);
}
