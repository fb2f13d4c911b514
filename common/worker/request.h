/* A batch of operations. It is built and checked on any thread, and then belongs to a worker until
 * the worker releases it. */
#pragma once

#include "base/buffer.h"
#include "base/list.h"
#include "math/squares.h"
#include "schema/strand.h"
#include "wire/messages.h"
#include "worker/flow.h"

/* Kinds of operation beside those of gkv_op_kind. */
enum {
    OP_SETTLE = 32, /* waits until everything before it has been sent or has finished */
    OP_CALL,        /* one frame to one shard, and its reply */
    OP_GATHER, /* puts its input among the ranks' bytes at `first`; they all go to its output, if
                  any */
};

typedef struct op op;

/* What an operation has to do with one shard. Where there are relays, its values or its results go
 * in further pieces, its *legs*: one for each strand. */
typedef struct piece {
    flow flow;
    op *op;
    span span;
    uint64_t sent, received; /* elements */

    uint32_t bundles; /* that its legs end up in, or 0 */
    bool opened, begun, awaited, fresh;
    bool unmeasured; /* its shard has yet to tell its sum of squares */
    uint8_t asked;   /* the type of the frames that await an answer */
    uint64_t version;
    union {
        struct {
            uint64_t batch;
            uint64_t pin; /* that its shard keeps for it, or 0 */
        };
        strand strand; /* of a leg */
    };
} piece;

typedef enum op_state {
    OP_QUEUED,     /* behind its key's earlier operations, or its request's checks */
    OP_MERGED,     /* a push that counts as an earlier one of its key, and ends with it */
    OP_LOOKING_UP, /* its key */
    OP_RUNNING,
    OP_DELEGATED, /* its work is done by requests of its own, as in the ring */
    OP_COMPARING, /* a pull that has its answers, and waits for the request's others */
    OP_FINISHED,
} op_state;

/* What an operation has yet to give back. */
enum {
    HOLDS_LOAN = 1 << 0,  /* which keeps its request from completing */
    HOLDS_FENCE = 1 << 1, /* a barrier or drain waits for it */
    HOLDS_COPY = 1 << 2,  /* its source counts against the limit of copies */
};

/* The frames of an operation's present step, and their answers. */
typedef struct exchange {
    void (*then)(op *o); /* runs when nothing is unsent or awaited */
    size_t unsent, awaited;
    piece *pieces;
    size_t piece_count;
    frame header;             /* of the values that it sends */
    bool hands_over_residual; /* its legs to siblings take it along */
    uint32_t reply_flags;     /* of all its answers */
    double slowest; /* the least share of its result that a piece has, of those with any */
    uint64_t progress_us;
    list in_flight; /* while it awaits answers */
} exchange;

/* The values that come back to an operation. */
typedef struct intake {
    bool wanted;
    void *target;         /* where the first element goes */
    uint64_t aim;         /* the version to ask for */
    uint64_t version_low; /* the lowest that it got */
} intake;

struct op {
    gkv_op args; /* its key points into the request */
    int kind;    /* for a table, that of its like among the operations on tensors */
    uint64_t id;
    struct request *request;
    union {
        key_spec *spec;       /* init, set, collectives */
        hyper_change *change; /* configure */
    };
    gkv_result result;

    struct {
        uint32_t shard;
        frame frame;
        writer body;  /* goes out, and is replaced by the reply's */
        bool one_way; /* there is no reply */
        bool patient; /* its wait is no stall, however long */
    } call;

    uint32_t pair[2]; /* of a transfer or a step of the ring: the sender and the receiver */

    /* The rest is the worker's. */
    op_state state;
    unsigned holds;
    bool checked; /* against its key */
    bool failed;
    bool looked_again; /* its key was found to have been replaced */
    struct key *key;
    list in_key;     /* its place in the key's queue */
    op *next_merged; /* further pushes of the key, which count as this one */

    const struct cargo *cargo;
    slice source; /* the values that it sends */
    struct row_plan *plan;
    exchange step;
    intake values;
};

typedef enum read_phase {
    READ_AT_ONCE,
    READ_PINNING, /* its pulls learn what they would get */
    READ_FETCHING,
} read_phase;

/* Of the pushes that have a max_grad_norm. */
typedef struct joint_norm {
    double limit;
    squares sum;
    size_t unmeasured; /* pushes that have not started, and pieces of those that have */
} joint_norm;

typedef struct request {
    op *ops;
    size_t count;
    joint_norm *norm; /* NULL if nothing is clipped */
    fault error;      /* the first, if any */

    /* The outcome is known and the caller's tensors are free. Called once, from within any call
     * into the worker or any release of a slice, so it must do no more than take note. */
    void (*reported)(struct request *r);

    /* The worker has finished with it. Called once, and last. */
    void (*released)(struct request *r);

    _Atomic bool cancelled;
    uint64_t submitted_us, first_sent_us, last_sent_us; /* for traces */

    /* The rest is the worker's. */
    struct worker *worker;
    list link;
    uint64_t serial, batch;
    buffer loan; /* stands for the caller's tensors: every slice of them refers to it */
    size_t unresolved, unfinished, unread;
    bool pushes, sets; /* any of its operations */
    bool skips;
    bool overwrites; /* the value of some key that was there */
    bool outdated; /* a key was replaced, so what the others have answered may be of an older job */
    read_phase reading;
    uint64_t patient_since_us;
    uint32_t attempts;            /* at a consistent read */
    uint64_t seen, seen_since_us; /* a hash of what the last found */
    bool unchanged;               /* the one before it had found the same */
} request;

/* Checks and copies the caller's operations, of `op_size` bytes each. */
gkv_status request_init(request *r, const gkv_op *ops, size_t count, size_t op_size,
                        const spec_draft *defaults, fault *err);

/* Makes `count` blank operations of one kind, for the caller to fill. */
gkv_status request_init_blank(request *r, int kind, size_t count, fault *err);

void request_fini(request *r);

#define EACH_OP(o, r) for (op * (o) = (r)->ops; (o) < (r)->ops + (r)->count; (o)++)

/* Whether it has work of its own left. */
static inline bool op_is_pending(const op *o)
{
    return o->state != OP_MERGED && o->state != OP_FINISHED;
}

static inline bool op_pushes(const op *o)
{
    return o->kind == GKV_PUSH || o->kind == GKV_PUSHPULL;
}

static inline bool op_is_clipped(const op *o)
{
    return o->args.max_grad_norm > 0;
}

static inline bool op_has_rows(const op *o)
{
    return o->args.kind >= GKV_PUSH_ROWS && o->args.kind <= GKV_DELETE_ROWS;
}

static inline bool op_gathers(const op *o)
{
    return o->kind == OP_GATHER || o->kind == GKV_ALLGATHER;
}

/* Whether one of its tensors has a block for each rank. */
static inline bool op_has_blocks(const op *o)
{
    return o->kind == GKV_REDUCE_SCATTER || o->kind == GKV_ALLGATHER;
}

static inline bool op_is_transfer(const op *o)
{
    return o->kind == GKV_SEND || o->kind == GKV_RECEIVE;
}

static inline bool op_is_collective(const op *o)
{
    return o->kind == GKV_ALLREDUCE || o->kind == GKV_BROADCAST || o->kind == GKV_BARRIER ||
           o->kind == GKV_REDUCE_SCATTER || op_gathers(o) || op_is_transfer(o);
}

/* Whether the ranks' values are reduced, and not only passed on. */
static inline bool op_reduces(const op *o)
{
    return op_pushes(o) || o->kind == GKV_ALLREDUCE || o->kind == GKV_REDUCE_SCATTER;
}

static inline bool op_is_fence(const op *o)
{
    return o->kind == GKV_BARRIER || o->kind == GKV_DRAIN || o->kind == OP_SETTLE;
}

const char *op_verb(const op *o); /* "pushpull" */

/* Puts "key 'w'" or "allreduce 'loss'" before the message. */
gkv_status op_explain(const op *o, fault *err);
