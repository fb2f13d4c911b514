#include "server/monitor/job_samples.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

void add_counters(void *sum, const void *term, size_t bytes)
{
    for (size_t i = 0; i < bytes / sizeof(uint64_t); i++)
        ((uint64_t *)sum)[i] += ((const uint64_t *)term)[i];
}

static void sample_fini(job_sample *sample)
{
    free(sample->by_rank);
    free(sample->checkpoint_failure);
}

static bool make_room(job_samples *all)
{
    if (all->count < all->capacity)
        return true;
    size_t capacity = 2 * all->capacity + 16;
    job_sample *items = reallocarray(all->items, capacity, sizeof *items);
    if (!items)
        return false;
    all->items = items;
    all->capacity = capacity;
    return true;
}

static void add_job(void *arg, const job_view *job)
{
    job_samples *all = arg;
    const char *failure = job->checkpoints.failure;
    job_sample sample = {.running = job->running,
                         .ranks = job->size,
                         .stats = *job->stats,
                         .by_rank = calloc(job->size + 1, sizeof(rank_sample)),
                         .failed_checkpoints = job->checkpoints.failures,
                         .checkpoint_s = job->checkpoints.newest_s,
                         .checkpoint_failure = *failure ? strdup(failure) : NULL};
    if (!sample.by_rank || (*failure && !sample.checkpoint_failure) || !make_room(all)) {
        sample_fini(&sample);
        all->out_of_memory = true;
        return;
    }
    text_copy(sample.name, sizeof sample.name, job->name);
    for (uint32_t rank = 0; rank < job->size; rank++)
        sample.by_rank[rank] = (rank_sample){job->kept_waiting_us[rank], job->awaited_us[rank]};
    all->items[all->count++] = sample;
}

void job_samples_add(job_samples *all, const shard *s)
{
    shard_each_job(s, add_job, all);
}

/* By name, and then the most ranks first: lanes differ while a run starts. */
static int compare_samples(const void *left, const void *right)
{
    const job_sample *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : (a->ranks < b->ranks) - (a->ranks > b->ranks);
}

static void absorb(job_sample *job, job_sample *lane)
{
    job->running |= lane->running;
    add_counters(&job->stats, &lane->stats, sizeof job->stats);
    /* Lanes wait for a rank at the same time, so their times do not add up. */
    for (size_t rank = 0; rank < lane->ranks; rank++) {
        rank_sample *most = &job->by_rank[rank];
        most->kept_waiting_us = max_u64(most->kept_waiting_us, lane->by_rank[rank].kept_waiting_us);
        most->awaited_us = max_u64(most->awaited_us, lane->by_rank[rank].awaited_us);
    }
    job->failed_checkpoints = max_u64(job->failed_checkpoints, lane->failed_checkpoints);
    job->checkpoint_s = max_u64(job->checkpoint_s, lane->checkpoint_s);
    if (!job->checkpoint_failure) {
        job->checkpoint_failure = lane->checkpoint_failure;
        lane->checkpoint_failure = NULL;
    }
    sample_fini(lane);
}

void job_samples_merge(job_samples *all)
{
    if (all->count == 0)
        return;
    qsort(all->items, all->count, sizeof *all->items, compare_samples);
    job_sample *job = all->items;
    for (job_sample *next = job + 1; next < all->items + all->count; next++) {
        if (strcmp(next->name, job->name) == 0)
            absorb(job, next);
        else
            *++job = *next;
    }
    all->count = (size_t)(job + 1 - all->items);
}

void job_samples_fini(job_samples *all)
{
    for (size_t i = 0; i < all->count; i++)
        sample_fini(&all->items[i]);
    free(all->items);
}
