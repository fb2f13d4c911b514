/* Rank tables: the JSON files in which Ascend clusters say which ranks run on which host. */
#pragma once

#include "base/fault.h"

#include <jansson.h>

/* Its texts belong to the table. */
typedef struct placement {
    const char *server_id;
    const char *pod;     /* "" but in the pod variant */
    const char *address; /* of the host; "" if the table has only a label */
    int64_t device_id;
    int host_index; /* hosts count from 0, in the order of the file */
} placement;

typedef struct rank_table {
    json_t *document;
    placement *ranks; /* by rank */
    int size, hosts;
    uint64_t hash; /* of who runs where, so the same on every host */
} rank_table;

/* Reads versions 1.0 and 1.2, and the older form with its pod variant. Fails unless the table is
 * ready and agrees with itself. Needs rank_table_fini() either way. */
gkv_status rank_table_read(rank_table *table, const char *path, fault *err);
void rank_table_fini(rank_table *table);

/* Finds the host that `id` names: by its server_id, pod or address, or else by its index. For
 * NULL, finds the only host, or the one with this machine's name or one of its addresses. */
gkv_status rank_table_find_host(const rank_table *table, const char *id, int *host_index,
                                fault *err);
