/* A run and its members. Every shard keeps its own account of them, and none asks another. */
#pragma once

#include "roster/peer.h"

typedef enum member_state {
    MEMBER_EXPECTED, /* admitted, and yet to enter here */
    MEMBER_ACTIVE,
    MEMBER_DRAINING,
    MEMBER_LEFT,
    MEMBER_LOST,
    MEMBER_STATE_COUNT,
} member_state;

typedef struct member {
    member_state state;
    peer *peer; /* NULL before it enters and once it is gone */
    identity who;
    char address[ADDRESS_TEXT_BYTES];
    uint64_t changed_us;   /* when its state last changed */
    uint64_t last_push_us; /* 0 if never */
    uint64_t blamed_until_us;
    size_t owed_clips; /* for the open rounds that it has pushed */
    uint32_t group;    /* as in a rank_report, once it has said what `links` it has */
    char links[LINKS_TEXT_BYTES];
} member;

typedef struct run {
    uint64_t id;
    uint32_t size;
    uint8_t epoch;
    bool live;
    bool deterministic;
    bool survives_loss; /* on_loss=continue */
    uint64_t timeout_us;
    uint64_t *kept_waiting_us; /* per rank */
    uint32_t counts[MEMBER_STATE_COUNT];
    size_t relayed_rounds; /* that are open. Their values may come after their ranks have gone. */
    size_t clipped_rounds; /* that all have begun. Their CLIPs may come after their ranks drain. */
    fault last_loss;       /* if that was the last change of a member */
    fault failure;         /* that ended it, for ranks that have yet to enter */
    member members[];
} run;

run *run_new(const entry *e, uint64_t timeout_us, uint64_t now_us); /* NULL when out of memory */
void run_free(run *r);

void run_seat(run *r, uint32_t rank, peer *p, uint64_t now_us);
void run_set_state(run *r, uint32_t rank, member_state state, uint64_t now_us);

/* Whether rounds wait for it. */
static inline bool member_counts(const member *m)
{
    return m->state <= MEMBER_ACTIVE;
}

static inline bool member_gone(const member *m)
{
    return m->state >= MEMBER_LEFT;
}

/* Whether the run would miss it. One that has left may still be a relay, or owe a CLIP. */
static inline bool run_needs(const run *r, uint32_t rank)
{
    return r->members[rank].state != MEMBER_LEFT || r->relayed_rounds > 0 ||
           r->members[rank].owed_clips > 0;
}

/* Those that a barrier, a drain or the end of the run can overtake, and must wait for. */
static inline size_t run_late_rounds(const run *r)
{
    return r->relayed_rounds + r->clipped_rounds;
}

static inline uint32_t run_count(const run *r, member_state state)
{
    return r->counts[state];
}

static inline uint32_t run_count_gone(const run *r)
{
    return r->counts[MEMBER_LEFT] + r->counts[MEMBER_LOST];
}

/* If every member that is left is draining, lets them all go on, in the next epoch. */
bool run_finish_drain(run *r, uint64_t now_us);

/* Notes that rounds lacked only this rank from `since_us` until now. Many keys count as one. */
void run_blame(run *r, uint32_t rank, uint64_t since_us, uint64_t now_us);

/* Returned by value, to be used in place: "rank 3 (node7, pid 4121)". */
typedef struct rank_text {
    char text[PEER_TEXT_BYTES + 24];
} rank_text;

rank_text name_rank(uint32_t rank, const identity *who);
rank_text run_name(const run *r, uint32_t rank);
