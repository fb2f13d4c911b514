/* A job on one shard, and the beginning and end of its runs. */
#pragma once

#include "base/map.h"
#include "roster/gathering.h"
#include "shard/snapshot.h"

#define MAX_JOBS 4096
#define MOST_DISK_REQUESTS 16 /* of one peer */

struct shard {
    shard_config config;
    scratch tools;
    disk disk; /* its `send` is NULL if there is none */
    uint64_t clock_origin_us;
    uint64_t now_us; /* of the event in hand */
    uint64_t trimmed_us;
    uint64_t last_run_id;
    size_t peer_count;
    list jobs; /* sorted by name */
    size_t job_count;
    size_t waiting_pulls;
    reduce_input inputs[GKV_MAX_RANKS + 1]; /* scratch for closing a round */
};

/* It is in memory while any peer names it, but exists for clients only once it has a birth. */
typedef struct job {
    shard *shard;
    list link;
    char name[GKV_MAX_JOB_BYTES + 1];
    size_t users; /* peers and requests */
    bool is_view; /* it is one observer's own, for reading a checkpoint */
    budget *budget;

    uint64_t birth;
    seat seat;
    bool temporary;

    map parts; /* by id: of keys and of collectives */
    list keys; /* parts of keys, oldest first */
    list collectives;
    uint64_t next_serial;
    list rounds; /* that are open, oldest first */
    list waiters;

    gathering gathering;
    run *run; /* the live or last one, or NULL */
    uint64_t last_run_id;
    bool clean, touched; /* as in job_state */
    fault failure;       /* of the last run that ended */
    job_state at_start;  /* what the live run found */
    uint64_t era;        /* grows whenever the count of rounds starts again */
    job_stats stats;

    list disk_requests;
    bool has_checkpoints;
    generation written; /* last, with this outcome: */
    fault write_failure;
    snapshot *staged; /* loaded and yet to be installed; NULL if it is the one restored */
    generation staged_as;
    generation restored; /* if nothing has changed since */
} job;

static inline run *job_live_run(const job *j)
{
    return j->run && j->run->live ? j->run : NULL;
}

/* A frame in hand. Handlers that fail leave the answer to the caller. */
typedef struct message {
    peer *from;
    job *job;
    const frame *frame;
    slice *payload;
    reader body; /* over the payload */
} message;

gkv_status handle_join(message *m, fault *err);
gkv_status handle_enter(message *m, fault *err);
gkv_status handle_drain(message *m, fault *err);
gkv_status handle_leave(message *m, fault *err);
gkv_status handle_fail(message *m, fault *err);
gkv_status handle_establish(message *m, fault *err);
gkv_status handle_drop(message *m, fault *err);
gkv_status handle_evict(message *m, fault *err);

/* Ends the live run, if there is one, and tells its members why. */
void job_fail(job *j, const fault *why);

/* The peer's connection has ended. May free the job. */
void job_detach(peer *p, const fault *why);

/* Finds the job or makes it. It lasts while it has data or users. */
gkv_status job_obtain(shard *s, const char *name, bool is_view, job **out, fault *err);
void job_unuse(job *j);

void job_tick(job *j);
void job_free(job *j);

gkv_status job_reserve(job *j, uint64_t bytes, fault *err);
void job_release(job *j, uint64_t bytes);

bool peer_may_see(const peer *p, const char *job_name);
