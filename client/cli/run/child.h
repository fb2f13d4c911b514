/* One worker or server: its process, its log, and the pipes from it. */
#pragma once

#include "base/fault.h"
#include "client/cli/run/relay.h"

#include <sys/types.h>

typedef struct child {
    char name[24]; /* "rank 3", "server 0" */
    pid_t pid;     /* also of its process group; 0 when it is not running */
    bool told_to_stop;
    relay out, err;
    int log;   /* or -1 */
    char *dir; /* holds the log; or NULL */
} child;

/* With a `log_dir`, makes KIND-NUMBER/log in it, empty. Needs child_fini() either way. */
gkv_status child_init(child *c, const char *kind, int number, const char *log_dir, fault *err);
void child_fini(child *c);

/* Starts a program with this process's environment, which it records beside the log. gradkv's own
 * programs are looked for beside this one first. The child dies if this process does. */
gkv_status child_start(child *c, char *const *argv, bool keep_stdin, fault *err);

/* Signals it and its process group, and wakes them if they are stopped. */
void child_signal(child *c, int signal);

/* Shows the last few lines of its log on standard error. */
void child_show_log(const child *c);

/* Calls `visit` for each process of the machine that has not ended. */
typedef struct process_ids {
    pid_t pid, parent, session;
} process_ids;
void each_process(void (*visit)(const process_ids *ids, void *arg), void *arg);
