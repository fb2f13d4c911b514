/* The files of publications:
 *
 *   published/JOB.NAME/SERIAL.lane-1-of-4.gkv
 *   published/JOB.NAME/SERIAL.committed         a hint that the editions before it can stay on disk
 *
 * NAME is a hash. A file has one lane's pages of an edition: all of them, or what has changed since
 * its base, whose file the same lane has. A version counts once its home's file exists. */
#pragma once

#include "shard/edition.h"
#include "store/blocks.h"
#include "store/directory.h"

#define PUBLISHED_NAME "published"

enum { BLOCK_EDITION = 16, BLOCK_EDITION_PAGE };

/* What a file's name says. A mark of a commit has no lanes. */
typedef struct edition_file {
    uint64_t serial;
    uint32_t lane, lanes;
} edition_file;

path edition_file_path(const char *directory, edition_file file);

/* The first block of a file. */
typedef struct edition_heading {
    char job[GKV_MAX_JOB_BYTES + 1], name[GKV_MAX_KEY_BYTES + 1];
    uint32_t server, servers;
    bool whole;
    edition_info info;
} edition_heading;

/* The caller closes `f`, also after a failure. */
gkv_status edition_file_open(block_file *f, const char *directory, edition_file file,
                             edition_heading *heading, fault *err);

typedef struct edition_files {
    edition_file *all; /* the oldest first */
    size_t count;
} edition_files;

/* Also removes what a writer left unfinished, if `tidies`. The caller frees `all`, whatever
 * happens. */
gkv_status edition_files_list(const char *directory, bool tidies, edition_files *out, fault *err);

/* For store_run(). */
gkv_status edition_write(const store *s, disk_request *e);
gkv_status editions_prune(const store *s, disk_request *e);
gkv_status editions_erase(const store *s, disk_request *e);
