/* One reading of the daemon, from which /metrics and /healthz are written. */
#pragma once

#include "host/host.h"
#include "net/acceptor.h"
#include "server/monitor/job_samples.h"
#include "server/monitor/publication_samples.h"
#include "server/monitor/slot_samples.h"
#include "server/quotas.h"

typedef struct reading {
    /* The main thread's own figures, which the caller sets. The rest starts zeroed. */
    const char *sum; /* the kernels' name */
    uint64_t start_time_s;
    uint64_t lanes;
    uint64_t memory_limit_bytes, job_memory_limit_bytes;
    uint64_t failed_reloads;
    acceptor_stats handshakes;

    uint64_t memory_bytes;
    host_stats hosts; /* of the lanes, and not of the copies of slots */
    job_samples jobs;
    list publications;
    slot_samples slots;
    bool out_of_memory; /* some samples are missing */
} reading;

/* Reads the cluster, which is NULL for a daemon that is in none. */
void reading_begin(reading *r, struct cluster_node *cluster, quotas *memory);
void reading_add_lane(void *arg, shard_host *h); /* for lane_visit(), with the reading as `arg` */
void reading_end(reading *r);                    /* adds up the samples of each job */
void reading_fini(reading *r);
