/* The daemon's counters, gathered from its lanes and written in Prometheus's text format. */
#pragma once

#include "host/host.h"
#include "net/acceptor.h"
#include "server/job_samples.h"
#include "server/publication_metrics.h"
#include "server/slot_samples.h"

#include <stdio.h>

/* One reading. Starts zeroed, but for `slots`. */
typedef struct metrics {
    const char *sum; /* the kernels' name */
    uint64_t start_time_s;
    uint64_t lanes;
    uint64_t memory_bytes, memory_limit_bytes, job_memory_limit_bytes;
    uint64_t failed_reloads;
    acceptor_stats handshakes;
    slot_samples slots;

    /* Filled by metrics_add_host() and metrics_add_shard(). */
    host_stats hosts;
    job_samples jobs;
    publication_metrics publications;
    bool out_of_memory;
} metrics;

/* For lane_visit(), with the metrics as `arg`. */
void metrics_add_host(void *arg, shard_host *h);
void metrics_add_shard(void *arg, const shard *s); /* likewise, for a slot's primary */

/* Adds up the lanes' samples of each job, and writes everything. */
void metrics_write(metrics *m, FILE *out);

void metrics_fini(metrics *m);
