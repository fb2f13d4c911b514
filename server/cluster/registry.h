/* Where a cluster keeps its jobs' maps: a store with linearizable reads and a compare-and-swap,
 * which is all that daemons need to agree. Both calls block for a bounded time, and one thread
 * makes them. */
#pragma once

#include "base/bytes.h"
#include "base/fault.h"

/* `value` lasts for the call. A revision is above 0, and differs after each swap. */
typedef void registry_visitor(void *arg, const char *job, reader value, uint64_t revision);

typedef struct registry {
    /* Visits every job, as of one instant during the call. A call that fails visits none. */
    gkv_status (*read)(void *self, registry_visitor *visit, void *arg, fault *err);

    /* Writes if the job has that revision, or with 0 none, and otherwise fails with GKV_E_BUSY.
     * After any other failure it may have written, or may yet. */
    gkv_status (*swap)(void *self, const char *job, uint64_t revision, reader value, fault *err);

    void *self;
} registry;
