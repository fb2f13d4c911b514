/* Files of checksummed blocks. A file appears under its name only once all of it is on the disk. */
#pragma once

#include "base/bytes.h"
#include "base/fault.h"

#include <limits.h>
#include <stdio.h>

#define FILE_VERSION 1
#define BLOCK_MAX_BYTES MIB /* of its description, and of its data */

typedef struct block_place {
    uint64_t offset, number;
} block_place;

typedef struct block_file {
    FILE *stream;
    char path[PATH_MAX];
    uint64_t blocks;
    uint64_t bytes, flushed_bytes;
    _Atomic uint64_t *progress_us; /* gets the time of each block, unless it is NULL */

    /* Of the block that was read last. */
    block_place place;
    uint32_t type;
    reader description;
    uint32_t data_bytes;
    bool data_unread;
    uint64_t data_checksum;
    uint8_t *room;
} block_file;

gkv_status block_file_create(block_file *f, const char *path, fault *err);

/* Finishes `description`. Types count from 1. */
gkv_status block_write(block_file *f, uint32_t type, writer *description, const void *data,
                       size_t data_bytes, fault *err);

/* Ends the file and, if `status` is GKV_OK, syncs and renames it. Otherwise removes it. */
gkv_status block_file_commit(block_file *f, gkv_status status, fault *err);

/* Whatever is wrong with a file's contents is GKV_E_DATA. */
gkv_status block_file_open(block_file *f, const char *path, fault *err);
void block_file_close(block_file *f); /* also after a failure */

/* Moves to the next block, past the data of the last. At the end, `type` is 0. */
gkv_status block_next(block_file *f, fault *err);

/* Goes back to a block that has been passed. */
gkv_status block_seek(block_file *f, block_place place, fault *err);

/* The data lasts until the next block. */
gkv_status block_data(block_file *f, const uint8_t **data, fault *err);

gkv_status block_damaged(const block_file *f, const char *how, fault *err);

/* Makes a directory's entries durable. */
gkv_status sync_directory(const char *path, fault *err);
