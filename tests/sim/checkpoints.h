/* A checkpoint that was acknowledged survives, as one cut with the ranks' own state. */
#pragma once

#include "tests/sim/oracle.h"

typedef struct checkpointer {
    actor *actor;
    gkv_request *written; /* of the last checkpoint, unless the rank waited for it */
    uint32_t step;
    uint64_t began_us;
} checkpointer;

void checkpoint_take(checkpointer *c, gkv *kv);
void checkpoint_finish(checkpointer *c); /* waits for the one that is being written */

/* Puts the actor at the step of the checkpoint, if there is one. */
void checkpoint_restore(actor *a, gkv *kv);
