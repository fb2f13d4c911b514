/* A table's rows in a checkpoint's file.
 *
 * A block's description has the row_set, the width of a row, the writer's lane and count of lanes,
 * and the ids. Its data is their rows, with the optimizer's state. Under max_rows the least
 * recently updated come first. A reader goes by the ids, and by the lane only to pass over a block.
 */
#pragma once

#include "store/assembly.h"
#include "store/blocks.h"

gkv_status row_blocks_write(block_file *f, uint32_t type, const seat *at, const table *t,
                            fault *err);

typedef struct row_block {
    row_set set;
    size_t row_bytes, count;
    uint32_t lane, lanes;
    reader ids;
} row_block;

gkv_status row_block_describe(block_file *f, row_block *out, fault *err); /* the present one */

/* Gives the draft its rows of the present block. With no assembly, it only checks the block. */
gkv_status row_block_read(block_file *f, assembly *a, draft *d, fault *err);
