/* Some rows of a table, named by their ids, and reading them into a file. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/formats/tensor_file.h"

/* The invocation owns the ids, which take 8 bytes of memory for each row. */
typedef struct row_set {
    const gkv_key_info *table;
    uint64_t *ids;
    size_t count;
    uint64_t version;           /* of the table, as the rows were read */
    bool all_on_disk;           /* they are all that a checkpoint has */
    const gkv_changes *changes; /* if that is what they are; else NULL */
} row_set;

/* The rows of "7,42" or "[7, 42]", in that order. A negative id stands for its 64 bits. */
gkv_status row_set_parse(invocation *call, const gkv_key_info *table, const char *text,
                         row_set *out, fault *err);

/* The stored rows, or any `most` of them, by ascending id. */
gkv_status row_set_scan(invocation *call, gkv *kv, const gkv_key_info *table, size_t most,
                        row_set *out, fault *err);

/* The rows that have changed since a cursor, by ascending id. */
gkv_status row_set_changed(invocation *call, gkv *kv, const gkv_key_info *table, const char *since,
                           row_set *out, fault *err);

/* A loaded f32 tensor that has room for the rows, with its data still to be placed. */
tensor row_set_tensor(const row_set *rows, const char *name);

/* Writes the rows from `to` on. Unless `allow_torn` or they are changes, they all come from one
 * round. `label` names the file in messages. */
gkv_status row_set_read(row_set *rows, gkv *kv, place to, bool allow_torn, const char *label,
                        fault *err);

/* After reading a scan of all rows: fails unless the table is still as it was described. */
gkv_status row_set_check_whole(const row_set *rows, gkv *kv, fault *err);
