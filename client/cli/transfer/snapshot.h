/* A job's keys as the tensors of a file. A table becomes two: NAME.ids, which ascend, and
 * NAME.rows, in the same order. Its changes also have NAME.deleted and NAME.complete. */
#pragma once

#include "client/cli/transfer/renames.h"
#include "client/cli/transfer/row_set.h"

typedef struct snapshot {
    gkv *kv;
    named_keys keys;
    row_set *tables;
    size_t table_count;
    tensor *tensors; /* sorted by name; hand them to a writer or a file, which places them */
    size_t count;
    uint64_t bytes;
} snapshot;

/* Finds the keys, as renames_list() does, and the tensors' shapes, which for a table means reading
 * its ids. With a cursor `since` there must be one table, of which it takes only the changes. */
gkv_status snapshot_plan(invocation *call, gkv *kv, const char *glob, const char *since,
                         snapshot *out, fault *err);

/* Fills the tensors with one cut of the job. `label` names their file in messages. */
gkv_status snapshot_fill(const snapshot *s, bool allow_torn, const char *label, fault *err);
