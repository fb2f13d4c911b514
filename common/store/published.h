/* Loading the publications of a data directory, when a daemon starts. */
#pragma once

#include "shard/shard.h"
#include "store/store.h"

/* Into the daemon's shards, which no thread is running, and even beyond the memory limit. One that
 * is damaged is logged and set aside. `*progress_us` gets the time of each block that is read. */
gkv_status store_load_publications(const store *s, shard *const *shards, uint32_t count,
                                   const logger *log, _Atomic uint64_t *progress_us, fault *err);
