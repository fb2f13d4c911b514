/* One seed's cluster, and the record of all that has happened in it.
 *
 * A launcher starts the script's ranks, and starts them again after a failure. Each such attempt
 * meets its own mishaps. */
#pragma once

#include "tests/sim/census.h"
#include "tests/sim/model.h"

#define MAX_ATTEMPTS 4
#define MAX_MISHAPS 2

typedef struct world world;
typedef struct attempt attempt;

typedef enum mishap_kind {
    MISHAP_KILL,
    MISHAP_FREEZE,
    MISHAP_CUT,
    MISHAP_STOP,  /* SIGTERM, to a server */
    MISHAP_DISK,  /* writes fail */
    MISHAP_ABORT, /* the victim does these three itself, between steps */
    MISHAP_ABANDON,
    MISHAP_CLOSE,
    MISHAP_STORM, /* of cuts, which has no one victim */
} mishap_kind;

/* A process that takes part in an attempt: a rank, a newcomer or an observer. */
typedef struct actor {
    process process;
    attempt *attempt;
    uint32_t index;
    fiber *fiber;
    dice dice;

    int rank;      /* -1 while it is not known */
    bool opened;   /* its gkv_open() has succeeded */
    bool troubled; /* a mishap may have cost it its place */
    bool closing;  /* with nothing known to be wrong */
    bool finished; /* the script, and closed well */
    gkv_status status;
    struct mishap *orders;

    uint32_t step;            /* that it has reached */
    uint32_t acked[MAX_KEYS]; /* it knows that its deeds before this step have taken effect */
} actor;

typedef struct mishap {
    attempt *attempt;
    mishap_kind kind;
    uint32_t step; /* it comes soon after the first rank gets there */
    uint64_t struck_us, thawed_us;
    bool harmful; /* otherwise no run may fail of it */
    process *victim, *other;
    actor *actor; /* the victim, unless that is a server */
    uint32_t server;
} mishap;

struct attempt {
    world *world;
    uint32_t index;
    bool replaces; /* if_exists=replace */
    bool opened;
    bool begun; /* it is known where the script starts */
    bool over;
    uint32_t furthest_step;

    /* The keys start as the parent left them before that step. With no parent, there are none. */
    const attempt *parent;
    uint32_t parent_step;

    actor actors[MAX_ACTORS], observer;
    mishap mishaps[MAX_MISHAPS];
    uint32_t mishap_count;
    mishap *storm;     /* may be NULL */
    uint32_t waits_at; /* no rank begins this step, until an ordeal lets it */

    deed deeds[MAX_STEPS][MAX_KEYS][MAX_ACTORS];
    uint64_t digests[MAX_STEPS][MAX_KEYS]; /* of what ranks have read after the step, or 0 */

    /* By the step of a barrier: so many steps before it may wait behind an open round of the key.
     */
    uint32_t queued[MAX_STEPS][MAX_KEYS];

    float owed[MAX_BALANCED_ELEMS]; /* of the balanced key, by the ranks that have told */
    uint32_t debtors;
};

/* A point in the script at which a checkpoint was asked for. */
typedef struct bookmark {
    uint32_t attempt, step; /* step 0 stands for none */
} bookmark;

struct world {
    plan plan;
    dice dice;
    cluster cluster;
    housing housing;
    const attempt *last_opened;
    bookmark acked; /* the newest checkpoint that a rank was told of */
    attempt attempts[MAX_ATTEMPTS];
};

/* mishap.c */
void mishaps_start(attempt *t);
void mishap_strikes(mishap *m);
bool attempt_is_harmed(const attempt *t);
bool attempt_has_met(const attempt *t, mishap_kind kind);
bool may_be_left_out(const actor *a); /* of the rounds that the others go on with */

/* replicas/ordeals.c: in place of mishaps_start(). Its fiber ends soon after the attempt. */
fiber *ordeals_start(attempt *t);

/* actor.c */
gkv_status actor_open(actor *a, const char *options, gkv **kv);
void actor_kill(actor *a);
void observe_outcome(actor *a, gkv *kv); /* of an attempt in which every rank has closed well */

/* The bodies of processes, which take their actor. */
void *observer_main(void *arg);
void *trainer_main(void *arg);
