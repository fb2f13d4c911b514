/* Scripts: what the clients of a rig do, and what happens to their frames on the way.
 *
 * Any bytes are a script, since every field is taken modulo its range. Real workers turn the steps
 * into frames, so a conversation stays sound up to the frame that is tampered with. */
#pragma once

#include "base/util.h"
#include "gradkv.h"

#define MOST_STEPS 96

typedef struct step {
    uint8_t verb;
    uint8_t who; /* a bit for each client */
    uint8_t what, with;
    uint32_t flags;
    uint64_t value;
} step;

typedef enum verb {
    DO_JOIN,    /* what: the size of the run, less one; flags: JOIN_* */
    DO_OP,      /* what: a gkv_op_kind; with: a sample; flags: gkv_op's, and OP_* */
    DO_CALL,    /* what: a call_kind; with: a sample; value: the checkpoint or rank */
    DO_TAMPER,  /* with the who-th frame from now on; what: a tampering */
    DO_WAIT,    /* value: milliseconds */
    DO_END,     /* what: an ending */
    DO_STALL,   /* stops or restarts one direction (what) of the wires at one index (with) */
    DO_RESTART, /* the servers save their jobs, and load them again; what: an arrangement */
    VERB_COUNT,
} verb;

enum { A = 1, B = 2, C = 4, D = 8, CLIENTS = 4 };

/* Of any step: nothing moves before the next one. */
#define AT_ONCE (1U << 31)

enum {
    JOIN_OBSERVE = 1 << 0,
    JOIN_CONTINUE = 1 << 1,
    JOIN_DETERMINISTIC = 1 << 2,
    JOIN_TEMPORARY = 1 << 3,
    JOIN_REPLACE = 1 << 4,
    JOIN_ANY_RANK = 1 << 5,
    JOIN_RING = 1 << 6,
    JOIN_SCRATCH = 1 << 7,
    JOIN_OTHER_JOB = 1 << 8,
    JOIN_READ_ONLY = 1 << 9,
    JOIN_HOSTED = 1 << 10,     /* ranks 0 and 1 share a host, and so do 2 and 3 */
    JOIN_SUMS_FIRST = 1 << 11, /* and the hosts sum their pushes among them */
};

enum {
    OP_BATCHED = 1 << 8, /* with the next one */
    OP_NAN = 1 << 9,
    OP_NO_INPUT = 1 << 10,
    OP_IN_PLACE = 1 << 11,
    OP_OTHER_OPTIONS = 1 << 12, /* those of the sample that `value` picks */
    OP_OTHER_TENSOR = 1 << 13,
    OP_ARRAY = 1 << 14,
    OP_STREAM = 1 << 15,
    OP_LONG = 1 << 16,   /* a short sample becomes long enough for relays */
    OP_BLOCKS = 1 << 17, /* an allreduce becomes a reduce-scatter, and a broadcast an allgather */
    OP_CLIPPED = 1 << 18,
};

/* What the library asks of shards directly. */
typedef enum call_kind {
    CALL_LEAVE,
    CALL_REGROUP,
    CALL_LIST,
    CALL_JOBS,
    CALL_SUMMARIZE,
    CALL_SCAN,
    CALL_MEND,
    CALL_EVICT,
    CALL_DROP,
    CALL_CUT,
    CALL_AWAIT,
    CALL_CATALOG,
    CALL_VERIFY,
    CALL_LOAD,
    CALL_INSTALL,
    CALL_PRUNE,
    CALL_REWIND,
    CALL_REPORT,
    CALL_BEGIN_WRITE,
    CALL_CONFIRM,
    CALL_ESTABLISH,
    CALL_CHANGES,
    CALL_COUNT,
} call_kind;

typedef enum ending { END_DIE, END_ABORT, END_ABANDON, END_CANCEL, ENDING_COUNT } ending;

typedef enum arrangement { TWO_SERVERS, TWO_LANES, ONE_SHARD, ARRANGEMENT_COUNT } arrangement;

/* The keys that scripts use. */
typedef struct sample {
    const char *name;
    gkv_dtype dtype;
    uint64_t len; /* of a table, its dim */
    const char *options;
} sample;

typedef enum sample_id {
    PLAIN,
    ADAM,
    HALF,
    COUNTS,
    EMPTY,
    STALE,
    DELTAS,
    SPARSE,
    WIDE,
    PAGED,
    STATE,
    TABLE,
    BOUNDED_TABLE,
    ASYNC_TABLE,
    SAMPLE_COUNT,
} sample_id;

extern const sample samples[SAMPLE_COUNT];

typedef struct script {
    const char *name;
    const step *steps;
    size_t count;
} script;

/* Conversations in which nothing goes wrong, and those in which something does. */
extern const script calm_scripts[], rough_scripts[]; /* each ends with no name */
