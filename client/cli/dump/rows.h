/* Moving a table's rows between a dump and a job, a few MiB at a time. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/formats/tensor_file.h"

/* In all of these, the table is the one that has the tensors' name. */

/* Fills `ids`, which has room for as many as the table had when it was listed. */
gkv_status rows_scan_ids(gkv *kv, const tensor *ids, progress *bar, fault *err);

/* Pulls one array of those ids into `rows`, or sets it from there, as `kind` says. */
gkv_status rows_move(gkv *kv, gkv_op_kind kind, gkv_array array, const tensor *ids,
                     const tensor *rows, progress *bar, fault *err);
