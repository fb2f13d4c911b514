/* Whole reads and writes, scratch space, and files that appear complete or not at all. */
#pragma once

#include "base/fault.h"

/* A position in an open file. */
typedef struct place {
    int fd;
    uint64_t offset;
} place;

static inline place place_after(place at, uint64_t bytes)
{
    return (place){at.fd, at.offset + bytes};
}

gkv_status disk_read(place from, void *data, size_t len, fault *err);
gkv_status disk_write(place to, const void *data, size_t len, fault *err);

/* Opens a file with no name, which is gone once it is closed. It is in memory if `expected_bytes`
 * are few, and otherwise in $TMPDIR or /var/tmp. */
gkv_status scratch_open(int *fd, uint64_t expected_bytes, fault *err);

/* The same, on the file system where `path` is or will be. */
gkv_status scratch_open_beside(int *fd, const char *path, fault *err);

/* A file that is being written. If the process fails or is interrupted before draft_commit(), the
 * draft vanishes and what was at `path` stays. A process has one draft at a time. */
typedef struct draft {
    int fd;
    char *path;
    char *temporary; /* its name meanwhile, if it needs one */
} draft;

gkv_status draft_init(draft *d, const char *path, fault *err);
gkv_status draft_commit(draft *d, fault *err);
void draft_fini(draft *d); /* also after a failed draft_init() */

/* All three, for a file whose bytes are at hand. A message starts with the path. */
gkv_status draft_write_file(const char *path, const void *data, size_t len, fault *err);
