/* The daemon's memory limit, and under it one budget per job, which all lanes share. */
#pragma once

#include "base/budget.h"
#include "base/list.h"

#include <pthread.h>

typedef struct quotas {
    budget total;
    uint64_t job_limit_bytes;
    pthread_mutex_t lock;
    list jobs;

    /* The main thread's. */
    uint64_t peak_bytes; /* since the last sweep that found something */
    unsigned seconds, sweeps_due;
} quotas;

/* A `job_limit_bytes` of 0 means none. */
void quotas_init(quotas *q, uint64_t limit_bytes, uint64_t job_limit_bytes);
void quotas_fini(quotas *q);

/* What is reserved, borrowed or cached: by all jobs, and by one. Any thread. */
uint64_t quotas_total_bytes(const quotas *q);
uint64_t quotas_job_bytes(quotas *q, const char *job);

/* Called each second. Returns what jobs have freed to the system, which free() leaves undone. */
void quotas_sweep(quotas *q);

/* The budget_open and budget_close of a shard_config, with the quotas as `arg`. Any thread. */
budget *quotas_open(void *arg, const char *job);
void quotas_close(void *arg, budget *b);
