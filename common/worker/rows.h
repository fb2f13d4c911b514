/* Operations on the rows of a table. They go the way of any push, pull or set, but their pieces are
 * runs of a plan: the operation's ids, each once, sorted by shard. */
#pragma once

#include "worker/send.h"

extern const cargo rows_cargo;

gkv_status rows_check_fit(const op *o, fault *err);

/* Plans and sends a pull, set or delete. */
void rows_ask(op *o, frame header, void (*then)(op *o));
void rows_drop_plan(op *o);

/* Whether its answers have only the rows that have changed. */
static inline bool rows_come_sparse(const op *o)
{
    return o->step.header.type == FRAME_PULL_ROWS && o->step.header.flags & FLAG_BASE;
}
