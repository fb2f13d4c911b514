#include "server/quotas.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>

typedef struct job_quota {
    list node;
    budget budget;
    unsigned users;
    char job[];
} job_quota;

void quotas_init(quotas *q, uint64_t limit_bytes, uint64_t job_limit_bytes)
{
    *q = (quotas){.total = {.limit_bytes = limit_bytes, .label = "the daemon's --max-memory"},
                  .job_limit_bytes = job_limit_bytes ? job_limit_bytes : UINT64_MAX};
    pthread_mutex_init(&q->lock, NULL);
    list_init(&q->jobs);
}

void quotas_fini(quotas *q)
{
    pthread_mutex_destroy(&q->lock);
}

static uint64_t taken_bytes(const budget *b)
{
    return b->used_bytes + b->borrowed_bytes + b->cached_bytes;
}

uint64_t quotas_total_bytes(const quotas *q)
{
    return taken_bytes(&q->total);
}

/* The lanes free their buffers a moment after a job has released them, so one look is not enough.
 */
void quotas_sweep(quotas *q)
{
    enum { SWEEPS = 3, ROUTINE_S = 30 };
    uint64_t bytes = quotas_total_bytes(q);
    if (bytes + 8 * MIB < q->peak_bytes) {
        q->sweeps_due = SWEEPS;
        q->peak_bytes = bytes;
    }
    q->peak_bytes = max_u64(q->peak_bytes, bytes);
    if (++q->seconds % ROUTINE_S == 0 || q->sweeps_due > 0)
        malloc_trim(0);
    q->sweeps_due -= q->sweeps_due > 0;
}

static job_quota *find(const quotas *q, const char *job)
{
    LIST_EACH (job_quota, quota, &q->jobs, node)
        if (strcmp(quota->job, job) == 0)
            return quota;
    return NULL;
}

uint64_t quotas_job_bytes(quotas *q, const char *job)
{
    pthread_mutex_lock(&q->lock);
    const job_quota *quota = find(q, job);
    uint64_t bytes = quota ? taken_bytes(&quota->budget) : 0;
    pthread_mutex_unlock(&q->lock);
    return bytes;
}

static job_quota *add(quotas *q, const char *job)
{
    size_t name_bytes = strlen(job) + 1;
    job_quota *quota = calloc(1, sizeof *quota + name_bytes);
    if (!quota)
        return NULL;
    quota->budget.limit_bytes = q->job_limit_bytes;
    quota->budget.label = "the job's quota (--max-job-memory)";
    quota->budget.parent = &q->total;
    memcpy(quota->job, job, name_bytes);
    list_append(&q->jobs, &quota->node);
    return quota;
}

budget *quotas_open(void *arg, const char *job)
{
    quotas *q = arg;
    pthread_mutex_lock(&q->lock);
    job_quota *quota = find(q, job);
    if (!quota)
        quota = add(q, job);
    if (quota)
        quota->users++;
    pthread_mutex_unlock(&q->lock);
    return quota ? &quota->budget : NULL;
}

void quotas_close(void *arg, budget *b)
{
    quotas *q = arg;
    job_quota *quota = CONTAINER_OF(b, job_quota, budget);
    pthread_mutex_lock(&q->lock);
    if (--quota->users == 0) {
        list_remove(&quota->node);
        free(quota);
    }
    pthread_mutex_unlock(&q->lock);
}
