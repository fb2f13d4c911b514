/* The daemon's counters, gathered from its lanes and written in Prometheus's text format. */
#pragma once

#include "host/host.h"
#include "net/acceptor.h"
#include "server/job_samples.h"
#include "server/publication_metrics.h"

#include <stdio.h>

/* One reading. Starts zeroed. */
typedef struct metrics {
    const char *sum; /* the kernels' name */
    uint64_t start_time_s;
    uint64_t lanes;
    uint64_t memory_bytes, memory_limit_bytes, job_memory_limit_bytes;
    uint64_t failed_reloads;
    acceptor_stats handshakes;

    /* Filled by metrics_add_host(). */
    host_stats hosts;
    job_samples jobs;
    publication_metrics publications;
    bool out_of_memory;
} metrics;

/* For lane_visit(), with the metrics as `arg`. */
void metrics_add_host(void *arg, shard_host *h);

/* Adds up the lanes' samples of each job, and writes everything. */
void metrics_write(metrics *m, FILE *out);

void metrics_fini(metrics *m);
