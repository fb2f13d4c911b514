/* Files in memory, for one who needs all of their tensors at once. */
#pragma once

#include "client/cli/formats/disk.h"

/* Zeroed, it is empty. */
typedef struct mapping {
    struct region *regions; /* one for each descriptor */
    size_t count;
} mapping;

/* Gives the `bytes` at a place, or NULL for none. They last until mapping_fini(), and until then
 * the descriptor must stay open and its file keep its size. */
gkv_status mapping_find(mapping *m, place at, uint64_t bytes, const void **data, fault *err);

void mapping_fini(mapping *m);
