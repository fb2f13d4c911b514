#include "tests/support/ranks.h"

#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

process *rank_start(int rank, int size, rank_fn body, void *arg)
{
    process *p = process_fork(scratch_text("rank %d", rank));
    if (p)
        return p;
    setvbuf(stdout, NULL, _IONBF, 0);
    setenv("GRADKV_RANK", scratch_text("%d", rank), 1);
    setenv("GRADKV_SIZE", scratch_text("%d", size), 1);
    body(rank, arg);
    process_exit(0);
}

process **ranks_start(int size, rank_fn body, void *arg)
{
    process **ranks = scratch_alloc(((size_t)size + 1) * sizeof(process *));
    for (int rank = 0; rank < size; rank++)
        ranks[rank] = rank_start(rank, size, body, arg);
    return ranks;
}

static _Noreturn void fail_with_output(process **ranks, const process *failed)
{
    const char *output = "";
    for (process **p = ranks; *p; p++)
        output =
            scratch_text("%s--- %s\n%s%s", output, (*p)->name, process_err(*p), process_out(*p));
    FAIL("%s ended with %d\n%s", failed->name, failed->status, output);
}

void ranks_join(process **ranks)
{
    for (bool waiting = true; waiting; usleep(2000)) {
        waiting = false;
        for (process **p = ranks; *p; p++) {
            if ((*p)->ended)
                continue;
            if (process_running(*p))
                waiting = true;
            else if ((*p)->status != 0)
                fail_with_output(ranks, *p);
        }
    }
}

void ranks_run(int size, rank_fn body, void *arg)
{
    ranks_join(ranks_start(size, body, arg));
}
