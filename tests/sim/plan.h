/* All that a seed decides ahead of time: the cluster, the keys, and the script that ranks follow.
 */
#pragma once

#include "schema/spec.h"
#include "tests/sim/play.h"
#include "tests/sim/server.h"

#define MAX_FOUNDERS 6
#define MAX_ACTORS (MAX_FOUNDERS + 2) /* with newcomers */
#define MAX_KEYS 6
#define MAX_STEPS 20
#define MAX_UNITS 136 /* of one key */
#define MAX_BALANCED_ELEMS (8 * CODEC_CHUNK_ELEMS)

typedef enum key_role {
    KEY_EXACT,     /* the oracle knows its bytes */
    KEY_LOSSY,     /* it knows only that all ranks must get the same ones */
    KEY_TALLY,     /* async: it counts each rank's pushes */
    KEY_ALLREDUCE, /* the name of a collective */
    KEY_BROADCAST,
    KEY_SCATTER, /* of a reduce-scatter */
    KEY_GATHER,
} key_role;

typedef struct key_plan {
    char name[2], options[128];
    key_role role;
    key_spec spec;
    uint64_t len;  /* of its tensors, which for a table have all the rows that are used */
    uint64_t unit; /* the elements that share their fate in a failure: a chunk, or a row */
    uint64_t ids[MAX_UNITS];
    bool lossy;     /* by its codecs */
    bool balanced;  /* what its codec has sent and what it still owes add up to what was pushed */
    bool fractions; /* its gradients round differently in every order of summing */
} key_plan;

typedef enum step_kind {
    STEP_INIT,
    STEP_ROUND,
    STEP_CONFIGURE,
    STEP_SET,
    STEP_DELETE,
    STEP_BARRIER,
    STEP_DRAIN,
    STEP_REGROUP,
    STEP_CHECKPOINT,
} step_kind;

typedef struct step {
    step_kind kind;
    uint32_t keys;    /* a bit for each */
    uint32_t drained; /* the actors that have gone ahead to the next drain */
    uint32_t actor;   /* who sets, or broadcasts */
    double lr;
} step;

typedef struct plan {
    uint64_t seed;
    weather weather;
    uint32_t servers; /* 0 in allreduce mode */
    uint32_t lanes[MAX_SIM_SERVERS];
    uint32_t replicas, slots; /* 0 unless the job has a map, */
    uint32_t first_servers;   /* which is made on so many */
    uint64_t server_machines[MAX_SIM_SERVERS];
    uint32_t ranks;
    bool deterministic, ring;
    bool hybrid, rooted; /* a hybrid run may do without a root */
    bool host_reduce;
    bool hasty;   /* no rank waits for a round of its own accord */
    bool elastic; /* on_loss=continue */
    bool twins;   /* the first two keys are always written together, in a batch of their own */
    bool drains;  /* or regroups */
    bool durable; /* there are data directories */
    uint32_t replica_sets, keep_checkpoints, disk_latency_us;

    uint32_t key_count;
    key_plan keys[MAX_KEYS];
    uint32_t step_count;
    step steps[MAX_STEPS];
} plan;

/* Which processes share a machine. It may change from one attempt to the next. */
typedef struct housing {
    uint64_t machines[MAX_ACTORS];
    obstacle obstacles[MAX_ACTORS];
} housing;

#define TWIN_KEYS 3U

#define EACH_BIT(i, mask)                                                                          \
    for (uint32_t i = 0; (mask) >> i; i++)                                                         \
        if ((mask) >> i & 1)

void plan_make(plan *p, uint64_t seed, play kind);
housing plan_housing(const plan *p, dice *d);

/* A bit for each key of that role. */
uint32_t plan_keys(const plan *p, key_role role);

const char *step_name(step_kind kind);
