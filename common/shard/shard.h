/* A shard: the parts of every job's keys that one lane holds, and the rounds that update them.
 * Pure: it takes frames and the time, and queues frames for its peers. */
#pragma once

#include "base/budget.h"
#include "base/log.h"
#include "math/kernels.h"
#include "slot/watch.h"
#include "wire/endpoint.h"
#include "wire/hello.h"
#include "wire/pages.h"

typedef struct shard shard;

typedef struct shard_config {
    const kernels *kernels;
    const logger *log;

    /* The budget of a job, which the other shards of its daemon share. NULL from budget_open means
     * out of memory. With no such functions there is no limit. */
    budget *(*budget_open)(void *arg, const char *job);
    void (*budget_close)(void *arg, budget *b);
    void *budget_arg;

    slot_tap tap; /* of every slot */

    /* Of a shard that is one copy of a slot. Both are NULL in any other. */
    const char *only_job;
    struct mirror *mirror;

    /* Whether a job has a map, and so is served by such copies alone. May be NULL. */
    bool (*has_map)(void *arg, const char *job);
    void *has_map_arg;

    /* In a rank: takes the frames that another rank sends to this one's relay. May be NULL. */
    gkv_status (*relay)(void *arg, uint32_t rank, const frame *f, slice payload, uint64_t now_us,
                        fault *err);
    void *relay_arg;
} shard_config;

/* NULL when out of memory. Run ids count microseconds from `clock_origin_us` before time 0, which
 * should be the calendar's, so that they never repeat. */
shard *shard_new(const shard_config *config, uint64_t clock_origin_us);
void shard_free(shard *s); /* after every connection has been closed */

typedef struct visitor {
    const hello *greeting;
    const grant *rights;
    const char *address;
    link_traits traits;

    /* Told when the endpoint has something new to send. It must not send from within the call. */
    void (*wake)(void *arg);
    void *wake_arg;
} visitor;

/* Gives the shard's end of a new connection. False when out of memory. */
bool shard_connect(shard *s, const visitor *client, endpoint *out);

/* Minds the deadlines. Call it every shard_tick_period_us(), which any frame may shorten. */
void shard_tick(shard *s, uint64_t now_us);
uint64_t shard_tick_period_us(const shard *s);

/* None of the waits has lasted through a time in which this process did not run. */
void shard_forgive(shard *s, uint64_t pause_us, uint64_t now_us);

/* Does one step of the work that takes too long for an event, and says whether there is more. The
 * waker is told when there is some. It must not work from within the call. */
bool shard_work(shard *s, uint64_t now_us);
bool shard_has_work(const shard *s);
void shard_use_waker(shard *s, void (*wake)(void *arg), void *arg);

/* Fails every live run, and dismisses everyone who waits for one. */
void shard_fail(shard *s, const fault *why);

size_t shard_peer_count(const shard *s);
bool shard_knows_job(const shard *s, const char *name); /* in memory or on disk */

/* For receiving into, so that a frame can become a page without a copy. */
pool *shard_pool(const shard *s);

/* Bucket i counts rounds of at most 100 us * 4^i; the last, all longer ones. */
#define LATENCY_BUCKETS 11

/* One job's counters on one shard. Summed over all shards, they are the job's. */
typedef struct job_stats {
    slot_totals stored;
    uint64_t memory_bytes; /* reserved */
    uint64_t rounds;       /* of the keys and collectives at home here */
    uint64_t skipped_rounds;
    uint64_t overflowed_rounds; /* counted by every shard where it happened */
    uint64_t failed_runs;       /* counted by the first lane of each server */
    uint64_t refused_requests;
    uint64_t wire_bytes_in, wire_bytes_out;   /* tensor data as it was sent */
    uint64_t plain_bytes_in, plain_bytes_out; /* and as it would be without compression */
    uint64_t latency[LATENCY_BUCKETS];        /* from a round's first push to its close */
    uint64_t latency_sum_us;
} job_stats;

/* How a job's checkpoints have gone. The first lane of a server hears how each went on all shards,
 * and the other lanes know only of their own failures. So the job's are the greatest numbers. */
typedef struct checkpoint_record {
    uint64_t failures;
    uint64_t newest_s;   /* when the newest was known to be whole, since 1970; 0 if there is none */
    const char *failure; /* why this shard could not write the last one; "" if it could */
} checkpoint_record;

typedef struct job_view {
    const char *name;
    bool running;
    const job_stats *stats;
    uint32_t size;                   /* of the present or last run */
    const uint64_t *kept_waiting_us; /* per rank: for how long rounds here lacked only it */
    const uint64_t *awaited_us;      /* per rank: the age of the oldest wait that lacks it now */
    checkpoint_record checkpoints;
} job_view;

/* Shows each job to `visit`. The view lasts for the call. */
void shard_each_job(const shard *s, void (*visit)(void *arg, const job_view *job), void *arg);

typedef struct follower_view {
    const char *name, *address;
    uint64_t version; /* that it has; 0 if none */
} follower_view;

typedef struct publication_visitor {
    void (*publication)(void *arg, const char *job, const char *name, const edition_info *newest);
    void (*follower)(void *arg, const follower_view *follower); /* of the last publication */
    void *arg;
} publication_visitor;

/* Shows the publications whose home it is. */
void shard_each_publication(const shard *s, const publication_visitor *v);
