/* Child processes. Each dies with the thread that started it, reads nothing, and writes to files,
 * so it never blocks on output. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define GRADKV (BUILD_DIR "/bin/gradkv")
#define GRADKVD (BUILD_DIR "/bin/gradkvd")
#define MINIMAL (BUILD_DIR "/bin/minimal")
#define ARGV(...) ((const char *const[]){__VA_ARGS__, NULL})

typedef struct process {
    const char *name;
    pid_t pid;
    bool ended;
    int status;      /* once ended: the exit status, or 128 + the signal that killed it */
    const char *out; /* once ended: all of its standard output */
    const char *err; /* and error */
    const char *out_path, *err_path;
    bool must_stop_cleanly; /* if it still runs when the test ends, process_stop() is called */
    struct process *next;
} process;

/* Starts a program, looked for in PATH. Give it variables by setenv(), or through "env". */
process *process_start(const char *const *argv);

/* Runs a program to its end: `process *p = RUN(GRADKV, "ls");`, then p->status, p->out, p->err. */
#define RUN(...) process_wait(process_start(ARGV(__VA_ARGS__)))

/* The same, but fails the test unless the status is 0, and returns the standard output. */
#define RUN_OK(...) process_run_ok(ARGV(__VA_ARGS__))
const char *process_run_ok(const char *const *argv);

#define CURL(...) RUN_OK("curl", "-s", "--noproxy", "*", __VA_ARGS__)

bool program_is_installed(const char *name);

/* Like fork(): returns NULL in the child, which must end by process_exit(), exit() or a signal. */
process *process_fork(const char *name);
_Noreturn void process_exit(int status); /* looks for leaks, then _exit() */

/* Whether Criterion's assertions may be used here: not in a child, a thread or an exit handler. */
bool process_in_test_body(void);

bool process_running(process *p);
process *process_wait(process *p);               /* the suite's timeout is the only limit */
process *process_expect(process *p, int status); /* waits; a mismatch shows the child's output */

void process_signal(process *p, int signal);
void process_freeze(process *p); /* returns once it is stopped */
void process_thaw(process *p);
void process_kill(process *p); /* SIGKILL; fails the test if it had already ended */
void process_stop(process *p); /* SIGTERM; fails the test unless it then exits with 0 */

/* What it has written so far. */
const char *process_out(const process *p);
const char *process_err(const process *p);

/* Waits for `text` on either stream, and returns the rest of that line. Fails if the child ends
 * without it. */
const char *process_await_line(process *p, const char *text);

int process_descriptors(pid_t pid);
uint64_t process_resident_bytes(pid_t pid);
