/* Workers: forked children that run a function with GRADKV_RANK and GRADKV_SIZE set.
 *
 * They assert with CHECK and its kin, never with Criterion's macros, and talk to the test through
 * scratch_shared() or by printing a line for process_await_line(). */
#pragma once

#include "tests/support/process.h"

typedef void (*rank_fn)(int rank, void *arg);

process *rank_start(int rank, int size, rank_fn body, void *arg);

/* Returns an array of `size` processes, followed by NULL. */
process **ranks_start(int size, rank_fn body, void *arg);

/* Waits for those of a NULL-terminated array that the test has not yet seen end. As soon as one
 * fails, so does the test, with every rank's output. */
void ranks_join(process **ranks);

void ranks_run(int size, rank_fn body, void *arg); /* starts and joins */
