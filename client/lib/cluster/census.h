/* Finding the jobs that have maps, of which the daemons' lanes know nothing. */
#pragma once

#include "client/lib/client.h"

/* Starts zeroed. */
typedef struct census {
    char (*jobs)[GKV_MAX_JOB_BYTES + 1];
    size_t job_count;
    writer present; /* the servers that have answered, as the `servers` option spells them */
    fault absence;  /* of the last that has not; GKV_OK if all have */
} census;

/* Asks each server in the connection's list. Call census_fini() in any case. */
gkv_status census_take(census *c, gkv *kv, uint64_t patience_us, fault *err);
void census_fini(census *c);
