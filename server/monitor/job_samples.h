/* What the lanes know of each job, copied out and put together for /metrics and /healthz. */
#pragma once

#include "shard/shard.h"

typedef struct rank_sample {
    uint64_t kept_waiting_us, awaited_us; /* as in a job_view */
} rank_sample;

typedef struct job_sample {
    char name[GKV_MAX_JOB_BYTES + 1];
    uint64_t running, ranks;
    job_stats stats;
    rank_sample *by_rank;
    uint64_t failed_checkpoints, checkpoint_s; /* as in a checkpoint_record */
    char *checkpoint_failure;                  /* NULL if no lane failed to write the last */
} job_sample;

/* Starts zeroed. */
typedef struct job_samples {
    job_sample *items;
    size_t count, capacity;
    bool out_of_memory; /* some are missing */
} job_samples;

/* Adds one for each job of a lane, or of a slot's primary. */
void job_samples_add(job_samples *all, const shard *s);

/* Leaves one for each job, sorted by name. */
void job_samples_merge(job_samples *all);

void job_samples_fini(job_samples *all);

/* For the structs of counters, which hold nothing but u64 fields. */
void add_counters(void *sum, const void *term, size_t bytes);
