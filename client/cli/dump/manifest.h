/* A dump is a folder with a safetensors file for each kind of array, in which a tensor has its
 * key's name, and a manifest with all else. docs/checkpoints.md has the format. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/output/progress.h"

#include <jansson.h>

/* The files are numbered by gkv_array, and then: */
enum {
    DUMP_ARRAY_COUNT = GKV_ARRAY_LAST_PUSH + 1,
    DUMP_IDS = DUMP_ARRAY_COUNT, /* of the rows that a table has in the arrays' files */
    DUMP_WORKERS,                /* the keys that hold the workers' own state */
    DUMP_FILE_COUNT,
};

#define WORKERS_GLOB ".gradkv/*"

typedef struct dumped_key {
    const char *name;
    const char *options;    /* as declared */
    const char *configured; /* what has changed since */
    uint64_t version, steps;
    bool is_table;
} dumped_key;

typedef struct dumped_file {
    const char *path;
    bool present;
    const char *sha256; /* NULL if it is not to be checked */
} dumped_file;

/* The invocation owns all that it points to. */
typedef struct manifest {
    const char *folder, *path;
    const char *job;
    const char *checkpoint; /* NULL for a dump of the job itself */
    dumped_file files[DUMP_FILE_COUNT];
    dumped_key *keys;
    size_t key_count;
} manifest;

manifest manifest_start(invocation *call, const char *folder); /* with only the paths */

gkv_status manifest_write(const manifest *m, fault *err);
gkv_status manifest_read(invocation *call, manifest *m, fault *err);

/* These read the files that are present: to fill in their checksums, and to compare them. */
gkv_status manifest_sum_files(invocation *call, manifest *m, uint64_t about_bytes, fault *err);
gkv_status manifest_check_files(const manifest *m, uint64_t about_bytes, fault *err);

/* Says what a command did: "wrote 4 keys (2 MiB) of job 'demo' to DIR". */
void manifest_report(const invocation *call, const manifest *m, const char *verb,
                     const char *preposition, uint64_t bytes);
