/* A batch of operations. It is built and checked on any thread, and then belongs to a worker until
 * the worker releases it. */
#pragma once

#include "base/buffer.h"
#include "base/list.h"
#include "wire/messages.h"

/* Kinds of operation beside those of gkv_op_kind. */
enum {
    OP_SETTLE = 100, /* waits until everything before it has been sent or has finished */
    OP_CALL,         /* one frame to one shard, and its reply */
};

typedef struct op op;

/* What an operation has to do with one shard. */
typedef struct piece {
    op *op;
    span span;
    uint64_t sent, received; /* elements */
    bool opened, begun, awaited;
    uint8_t asked; /* the type of the frames that await an answer */
    uint64_t version, batch;
} piece;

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
    } call;
    bool declines;    /* a broadcast that this rank takes part in, but has no use for */
    uint32_t pair[2]; /* of a step of the ring: the sender, and the receiver that hosts it */

    /* The rest is the worker's. */
    struct key *key;
    list in_key;     /* its place in the key's queue */
    list in_flight;  /* while it awaits answers */
    op *next_merged; /* further pushes of the key, which count as this one */
    bool merged, resolved, running, failed, finished;
    bool fenced;  /* a barrier or drain waits for it */
    bool lending; /* it keeps the request from being reported */
    bool copied;
    bool in_ring; /* its work is done by a request of its own for each step */

    void (*then)(op *o); /* runs when nothing is unsent or awaited */
    size_t unsent, awaited;
    piece *pieces;
    size_t piece_count;
    double slowest; /* the least share of its result that a piece has, of those that have any */
    uint64_t progress_us;

    struct row_plan *plan;
    frame header; /* of the values that it sends */
    slice source; /* where they are */
    void *target; /* where the result's first element goes */
    bool wants_values;
    uint32_t reply_flags; /* of all answers to the present step */

    uint64_t aim, version_low; /* of a pull: the version to ask for, and the lowest that it got */
    bool looked_again;
};

typedef struct request {
    op *ops;
    size_t count;
    fault error; /* the first, if any */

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
    bool skips;
    uint32_t attempts; /* at a consistent read */
    uint64_t seen_versions, seen_since_us;
} request;

/* Checks and copies the caller's operations, of `op_size` bytes each. */
gkv_status request_init(request *r, const gkv_op *ops, size_t count, size_t op_size,
                        const spec_draft *defaults, fault *err);

/* Makes `count` blank operations of one kind, for the caller to fill. */
gkv_status request_init_blank(request *r, int kind, size_t count, fault *err);

void request_fini(request *r);

static inline bool op_pushes(const op *o)
{
    return o->kind == GKV_PUSH || o->kind == GKV_PUSHPULL;
}

static inline bool op_has_rows(const op *o)
{
    return o->args.kind >= GKV_PUSH_ROWS && o->args.kind <= GKV_DELETE_ROWS;
}

static inline bool op_is_collective(const op *o)
{
    return o->kind == GKV_ALLREDUCE || o->kind == GKV_BROADCAST || o->kind == GKV_BARRIER;
}

static inline bool op_is_fence(const op *o)
{
    return o->kind == GKV_BARRIER || o->kind == GKV_DRAIN || o->kind == OP_SETTLE;
}

const char *op_verb(const op *o); /* "pushpull" */

/* Puts "key 'w'" or "allreduce 'loss'" before the message. */
gkv_status op_explain(const op *o, fault *err);
