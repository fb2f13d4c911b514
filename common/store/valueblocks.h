/* An array's values in a checkpoint's file: a block for each page. */
#pragma once

#include "codec/lossless.h"
#include "store/assembly.h"

/* A file, and what it takes to compress and expand its values. */
typedef struct session {
    block_file file;
    lossless *lossless;
    uint8_t *room; /* for a page, compressed or expanded */
} session;

gkv_status session_init(session *s, fault *err);
void session_fini(session *s); /* also after a failure */

gkv_status value_blocks_write(session *s, uint32_t type, const stored *part, gkv_array which,
                              fault *err);

typedef struct value_block {
    uint64_t first;
    size_t len;
    gkv_array which;
    bool packed;
} value_block;

/* Of the present block. The values last until the next. */
gkv_status value_block_describe(session *s, value_block *out, fault *err);
gkv_status value_block_values(session *s, const value_block *b, gkv_dtype dtype,
                              const uint8_t **values, fault *err);

/* Gives the draft its share of the present block. With no assembly, it only checks the block. */
gkv_status value_block_read(session *s, assembly *a, draft *d, fault *err);
