/* A job's checkpoints, over all of its servers. */
#pragma once

#include "client/lib/calls.h"
#include "wire/generation.h"

typedef struct catalog_entry {
    generation generation;
    uint32_t holders; /* servers that have all of their share */
    uint64_t bytes, written_s;
    bool whole, confirmed;
    bool pruned; /* a server that has a newer one has removed it, and the others will */
} catalog_entry;

typedef struct catalog {
    catalog_entry *entries; /* the newest first */
    size_t count;
} catalog;

gkv_status catalog_read(gkv *kv, catalog *out, fault *err); /* finish it in any case */
void catalog_fini(catalog *c);

/* Loads a generation on every shard and, if all could, installs it. `keep_unused` spares the keys
 * that it lacks, if they have never been updated. */
gkv_status install_generation(gkv *kv, generation g, bool keep_unused, uint64_t *rounds_lost,
                              fault *err);

/* The same for the newest one that can be read, with a warning for each that cannot. `*installed`
 * is NULL if the job has never had one; if it has and none is usable, that is GKV_E_DATA. */
gkv_status install_newest(gkv *kv, const catalog *c, bool keep_unused,
                          const catalog_entry **installed, uint64_t *rounds_lost, fault *err);
