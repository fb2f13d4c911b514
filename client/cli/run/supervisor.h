/* Starts a plan's servers and workers, watches them, and starts them again or stops them all. */
#pragma once

#include "client/cli/run/plan.h"

#include <signal.h>

/* Has the supervisor kill everything with no grace. */
#define SIGNAL_HURRY SIGUSR1

/* Takes a process of its own, which adopts and finally kills all orphans among its descendants.
 * SIGCHLD, SIGNAL_HURRY and `stop_signals` must be blocked. Any of the last stops the run, and is
 * still pending on return. Reports failures itself, and returns the exit status. */
int supervise(const plan *p, const sigset_t *stop_signals);
