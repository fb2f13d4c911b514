/* The life of a job's runs on one shard: how one is formed, loses its members and ends. */
#pragma once

#include "base/log.h"
#include "roster/gathering.h"

typedef struct roster roster;

/* What that means for whoever holds the job's data. */
typedef struct roster_ops {
    /* A run is about to begin. A failure refuses it. */
    gkv_status (*prepare)(roster *t, const entry *e, fault *err);

    /* The peer's operations are not to be answered. */
    void (*forget)(roster *t, peer *p);

    /* The members have changed, so rounds may close. A failure ends the run. After GKV_E_PENDING,
     * call roster_settle() once they have. */
    gkv_status (*close_rounds)(roster *t, fault *err);

    /* And then so may other waits. After a drain, the count of rounds starts again. */
    void (*end_waits)(roster *t, bool drained);

    /* The live run is over, with `why` if it failed. After a regroup, the next carries it on. */
    void (*ended)(roster *t, const fault *why, bool regrouped);
} roster_ops;

typedef struct roster_config {
    const roster_ops *ops;
    const logger *log;
    const char *job;
    const seat *seat;
    uint64_t clock_origin_us; /* the calendar's time at time 0 */
} roster_config;

struct roster {
    roster_config config;
    gathering gathering;
    run *run; /* the live or last one, or NULL */
    uint64_t last_run_id;
    fault failure; /* of the last run that ended */
};

void roster_init(roster *t, const roster_config *config);
void roster_fini(roster *t);

static inline run *roster_live_run(const roster *t)
{
    return t->run && t->run->live ? t->run : NULL;
}

/* Every lane sees the same comings and goings, so one speaks for the server. */
static inline bool roster_speaks(const roster *t)
{
    return t->config.seat->lane == 0;
}

void roster_apply(roster *t, applicant *a, uint64_t now_us); /* takes it */
gkv_status roster_enter(roster *t, peer *p, const entry *e, uint64_t now_us, fault *err);

/* A member drains or leaves. */
void roster_excuse(roster *t, uint32_t rank, member_state state, uint64_t now_us);

/* `why` says all: it is what the other ranks are told. */
void roster_lose(roster *t, uint32_t rank, const fault *why, uint64_t now_us);

/* The peer's connection has ended. */
void roster_detach(roster *t, peer *p, const fault *why, uint64_t now_us);

/* Ends the live run, if there is one, and tells its members why. */
void roster_fail(roster *t, const fault *why, uint64_t now_us);

/* Acts on the members' states: rounds may no longer wait for one, and the run may be over. */
void roster_settle(roster *t, uint64_t now_us);

void roster_tick(roster *t, uint64_t now_us);

/* As gathering_forgive(). */
void roster_forgive(roster *t, uint64_t pause_us, uint64_t now_us);

/* One that is larger than any that it knows of. */
uint64_t roster_next_id(const roster *t, uint64_t now_us);
