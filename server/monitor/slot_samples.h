/* What a daemon in a cluster knows of slots and their copies, for /metrics and /healthz. */
#pragma once

#include "base/list.h"
#include "shard/shard.h"

struct cluster_node;

typedef struct slot_sample {
    uint32_t primaries, backups; /* here; a copy that is being replaced makes it two */
    uint64_t sent_bytes;
    bool lacks_backup;
} slot_sample;

typedef struct map_sample {
    list link;
    char job[GKV_MAX_JOB_BYTES + 1];
    uint32_t replicas, slot_count;
    uint64_t memory_bytes; /* of all its copies here */
    slot_sample slots[];
} map_sample;

typedef struct slot_samples {
    list maps;
    bool in_cluster, reaches_etcd;
    fault trouble; /* unless it is GKV_OK, something is missing */
} slot_samples;

/* Also visits the shard of each primary. `node` is NULL for a daemon that is in no cluster. */
void slot_samples_init(slot_samples *all, struct cluster_node *node,
                       void (*visit)(void *arg, const shard *s), void *arg);
void slot_samples_fini(slot_samples *all);

map_sample *slot_samples_find(const slot_samples *all, const char *job); /* or NULL */

uint32_t count_without_backup(const map_sample *m); /* 0 if it is to have none */
