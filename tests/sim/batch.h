/* A rank's requests. A batch owns its tensors, and frees them once the library gives them back. */
#pragma once

#include "base/list.h"
#include "tests/sim/oracle.h"

#define MAX_BATCH_OPS (3 * MAX_KEYS)

typedef struct batch {
    actor *actor;
    list link;
    gkv_op ops[MAX_BATCH_OPS];
    reading readings[MAX_BATCH_OPS];
    size_t count;
    void *wholes[MAX_BATCH_OPS][2]; /* of the operations with blocks: what these are part of */

    gkv_request *request;
    uint64_t submitted_us;
    bool completed;
} batch;

batch *batch_new(actor *a);

/* Adds an operation on key `k`, for the actor's present step. */
gkv_op *batch_add(batch *b, gkv_op_kind kind, uint32_t k);

/* Gives the last operation an output: a new tensor, or sometimes its input. */
void batch_read(batch *b);

/* The same for a collective of blocks, given a tensor with all of them. */
void batch_read_blocks(batch *b, gkv_tensor all);

/* Puts it on `pending`. The oracle judges it when it completes. */
void batch_submit(batch *b, gkv *kv, list *pending);

/* Waits for them all, and frees them. */
void batches_finish(list *pending);

/* Says for a table what `op` says for a dense key: an operation on all the rows that are used. */
void op_suit_key(gkv_op *op, const key_plan *k);

/* The key's name in this attempt. */
const char *key_name(const attempt *t, uint32_t k);
