/* Moving tensors between files and a job, a piece at a time and all in one batch. */
#pragma once

#include "client/cli/arguments/operand.h"
#include "client/cli/jobs/contents.h"

/* A batch of pulls into files' tensors, or of sets from those of one loaded file. */
typedef struct transfer {
    gkv_op *ops;
    struct stream *streams;
    size_t count;
    uint64_t bytes;
    const tensor_file *source;
    progress *bar;
    fault failure; /* of the file, which says more than the request's */
} transfer;

transfer transfer_start(size_t capacity, const tensor_file *source);
void transfer_add(transfer *b, gkv_op op, const tensor *t); /* copies the options */

/* Runs and frees it. `request` is as for gkv_execute(), but is left alone by an empty batch. */
gkv_status transfer_finish(transfer *b, gkv *kv, progress *bar, gkv_request **request, fault *err);

/* Elements of a key. They go to their own places in the tensor's `data`. */
typedef struct span {
    const tensor *tensor;
    uint64_t first, len;
    uint64_t version; /* of the key, as it was read */
    const char *key;  /* NULL if it has the tensor's name */
} span;

/* `label` names the file in messages. */
gkv_status transfer_pull(gkv *kv, span *spans, size_t count, bool allow_torn, const char *label,
                         fault *err);

/* Passes a status on, and names the flag that gets past a torn key. */
gkv_status transfer_explain(gkv_status status, fault *err);

/* Makes a scratch file, which takes over the sorted `tensors` and has a place for each. About
 * `wanted_bytes` of it will be filled. */
gkv_status transfer_make_room(invocation *call, tensor *tensors, size_t count,
                              uint64_t wanted_bytes, tensor_file **file, fault *err);

/* Sets or creates a key for each loaded tensor, under its entry in `names`. */
gkv_status transfer_set(gkv *kv, const tensor_list *tensors, const char *const *names, fault *err);

#define HELP_ALLOW_TORN "accept keys left in the middle of a round, and tables that change"
