/* Loading the jobs that the daemon saved when it last stopped, and saving them again. */
#pragma once

#include "host/host.h"
#include "server/notify.h"
#include "store/store.h"

/* Both use shards that no thread is running, and keep systemd from giving up meanwhile. */
typedef struct saves {
    const store *store;
    shard *const *shards;
    uint32_t count;
    const logger *log;
    const notifier *notifier;
} saves;

/* A save that is damaged is logged and set aside. One that does not fit into memory is an error. */
gkv_status saves_load(const saves *s, fault *err);

gkv_status saves_write(const saves *s, fault *err);
