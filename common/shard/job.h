/* A job on one shard: its slot, its roster, and what is under way between them. */
#pragma once

#include "roster/roster.h"
#include "shard/disk.h"
#include "shard/publication.h"

#define MAX_JOBS 4096

struct shard {
    shard_config config;
    scratch tools;
    delta_coder *delta_coder;
    disk disk; /* its `send` is NULL if there is none */
    uint64_t clock_origin_us;
    uint64_t now_us; /* of the event in hand */
    uint64_t trimmed_us;
    size_t peer_count;
    list jobs; /* sorted by name */
    size_t job_count;
    size_t waiting_pulls;
    list pinning; /* pins that have borrowed memory */
    uint64_t next_pin, last_journal;
    list busy; /* jobs that may have work for shard_work() */
    void (*wake)(void *arg);
    void *wake_arg;
    bool shrinking;
    reduce_input inputs[2 * GKV_MAX_RANKS + 1]; /* for closing a round */
};

/* A job's dealings with the disk. */
typedef struct checkpoints {
    list requests;
    bool exist;
    bool marked;        /* the data directory says that the job is held here */
    bool forgotten;     /* it said so when the daemon started, and there was no save */
    generation written; /* last, with this outcome: */
    fault write_failure;
    uint64_t failures, newest_s; /* as in a checkpoint_record */
    uint64_t borrowed_bytes;     /* for the copies that updates make of what is being written */
    uint32_t cramped;            /* writes for which there was no room to borrow */
} checkpoints;

/* A restore first checks a checkpoint, and only then replaces the keys by it. */
typedef struct restoring {
    snapshot *checked; /* its parts, as filed; NULL if it is the one that was last installed */
    generation generation;
    uint64_t reserved_bytes;
    struct disk_request *loading; /* the keys have gone, and this brings the new ones */
    history afterwards;
    uint64_t rounds_lost;
    generation installed; /* if nothing has changed since */
} restoring;

/* Of a job that is one observer's own, for reading a checkpoint from its files. */
typedef struct viewing {
    struct disk_request *closing; /* ready to be sent, with the open files */
    list queue;                   /* of waiters */
    bool fetching;
} viewing;

/* It is in memory while any peer names it, but exists for clients only once it has a birth. */
typedef struct job {
    shard *shard;
    list link;
    char name[GKV_MAX_JOB_BYTES + 1];
    size_t users; /* peers and requests to the disk */
    bool is_view; /* it is one observer's own, for reading a checkpoint */
    bool temporary;
    account memory;
    slot slot;

    map parts; /* by id: of keys and of collectives */
    list keys; /* parts of keys, oldest first */
    list collectives;
    uint64_t next_serial;
    list rounds; /* that are open, oldest first */
    list waiters;
    list waited_on; /* parts that may have waiters */
    list chores;
    list backlogs; /* peers whose frames wait */
    list in_busy;
    uint64_t fences; /* barriers and drains that have been passed */
    uint64_t era;    /* grows whenever the count of rounds starts again */

    roster roster;
    slot_report at_start; /* what the live run found */
    list writers;         /* observers */
    uint64_t birth_offer;
    checkpoints checkpoints;
    restoring restoring;
    viewing viewing;
    shelf shelf;
    job_stats stats; /* but for what job_get_stats() adds */
} job;

/* A frame in hand. Handlers that fail leave the answer to the caller. */
typedef struct message {
    peer *from;
    job *job;
    const frame *frame;
    slice *payload;
    reader body; /* over the payload */
} message;

static inline uint64_t shard_calendar_s(const shard *s) /* since 1970 */
{
    return (s->clock_origin_us + s->now_us) / 1000000;
}

job *job_find(const shard *s, const char *name); /* NULL if it is not in memory */

/* Finds the job or makes it. It lasts while it has data or users. */
gkv_status job_obtain(shard *s, const char *name, bool is_view, job **out, fault *err);
void job_unuse(job *j);
void job_free(job *j);

/* Forgets its data, but for its publications. Its last run's id stays, so that the run's stragglers
 * are still refused. */
void job_wipe(job *j);

/* Every change of its slot goes through here. */
gkv_status job_apply(job *j, const change *c, fault *err);
void job_note(job *j, const change *c); /* one that cannot fail */
void job_rewrite_history(job *j, history h);

job_stats job_get_stats(const job *j);

/* Who pays for what is done on this peer's behalf. */
static inline account *peer_account(peer *p)
{
    return p->observer ? &p->memory : &p->job->memory;
}

static inline bool job_exists(const job *j)
{
    return j->slot.history.birth != 0;
}

/* Whether there is anything of it, in memory or on disk. */
static inline bool job_is_known(const job *j)
{
    return job_exists(j) || j->checkpoints.exist || j->checkpoints.forgotten || j->shelf.stocked;
}

static inline run *job_live_run(const job *j)
{
    return roster_live_run(&j->roster);
}

static inline void job_fail(job *j, const fault *why)
{
    roster_fail(&j->roster, why, j->shard->now_us);
}
