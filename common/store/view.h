/* Reading pieces of a checkpoint from its files, which stay open.
 *
 * It keeps where each block is, and nothing for each row. So finding rows by their ids takes a pass
 * over a table's ids, unless they are asked for in the order of a scan. */
#pragma once

#include "shard/disk.h"
#include "store/directory.h"
#include "store/valueblocks.h"

typedef struct file_view {
    assembly index;
    seat seat, writers;
    path directory;
    session session; /* its stream is one of the index's */
} file_view;

/* Once its index is complete. */
gkv_status view_prepare(file_view *v, fault *err);
void view_free(file_view *v); /* accepts NULL */

/* Does a request to fetch. */
gkv_status view_fetch(disk_request *e);
