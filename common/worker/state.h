/* The inside of a worker.
 *
 * Each key has a queue of operations, and only the one at its head runs. That alone keeps one
 * rank's calls in order, holds a push until the previous round has closed, and lets keys pass each
 * other. A running operation is a chain of steps: each sends frames, and names what to do `then`.
 */
#pragma once

#include "base/map.h"
#include "wire/outbox.h"
#include "worker/pacer.h"
#include "worker/worker.h"

/* A connection to a shard. */
typedef struct worker_link {
    worker *worker;
    uint32_t shard;
    bool local;
    outbox out;   /* messages, which go first */
    heap sending; /* pieces with values to send, which become frames as the link takes them */
    size_t begun; /* of those, how many have */
    link_window window;
    char label[];
} worker_link;

/* Of a key, since the count of rounds last started again. */
typedef struct era_counts {
    uint64_t era;
    uint32_t rounds;
    uint32_t batches[2]; /* with pushes, and of sets alone */
} era_counts;

/* A key, or the name of a collective. */
typedef struct key {
    uint64_t id;
    list link, in_ready;
    list ops;
    size_t users;           /* operations that point to it */
    size_t declarations;    /* inits and deletes among them */
    uint64_t pushed_serial; /* of the last request that pushes it */
    op *last_push;          /* valid while its request, of this serial, is being admitted: */
    uint64_t pushed_by;

    bool has_priority; /* from an init of this worker's, which outlasts a restore */
    bool known;        /* whether what follows is */
    key_spec spec;
    uint32_t birth;
    era_counts counts;

    float *residual; /* what the codec has yet to send */
    uint64_t residual_len;
    uint8_t *base; /* the value at `base_version`, which pulled changes are added to */
    uint64_t base_version;
    bool has_base;
} key;

struct worker {
    worker_config config;
    scratch tools;
    uint64_t now_us; /* of the event in hand */
    fault failure;

    layout layout;
    worker_link **links;
    span *spans; /* scratch, one per shard */
    pacer pacer;

    uint64_t history;    /* alike on all ranks, and new with each run or restore */
    uint32_t rank, size; /* 0 of 0 outside a run */
    uint8_t epoch;
    uint64_t era; /* grows whenever the count of rounds starts again */
    bool draining, established;
    uint64_t drained_us; /* when the last drain ended */

    map keys;
    list all_keys;
    list ready; /* keys whose first operation may be able to start */
    bool settling;
    list requests;
    uint64_t next_serial;
    map calls;
    uint32_t next_call;
    op *fence; /* that waits for the operations marked `fenced` */
    uint64_t copied_bytes;

    list in_flight; /* operations that await answers, by when they last made progress */
    uint64_t warned_us, stalled_us, trimmed_us;
    char stalled[GKV_MAX_KEY_BYTES + 32]; /* what the last WHY was about */
};

static inline worker *worker_of(const op *o)
{
    return o->request->worker;
}

static inline era_counts *key_counts(const worker *w, key *k)
{
    if (k->counts.era != w->era)
        k->counts = (era_counts){w->era};
    return &k->counts;
}

/* Of the array that a set or pull is about. */
static inline gkv_dtype op_dtype(const op *o)
{
    gkv_dtype dtype = o->key->spec.dtype;
    return o->args.array == GKV_ARRAY_VALUE ? dtype : dtypes[dtype].accumulator;
}

/* schedule.c */
void worker_settle(worker *w); /* starts what can start; every entry into the worker ends with it */
void op_note_failure(op *o, const fault *why);
void op_fail(op *o, const fault *why); /* notes it and finishes */
void op_fail_no_memory(op *o);
void op_finish(op *o);     /* may release its request */
void op_sent(op *o);       /* its values are all on their way */
void op_step_aside(op *o); /* leaves the key's queue, unfinished */
void op_requeue(op *o, bool last);
void op_resolve(op *o);
void key_resolve_ops(key *k);
key *key_obtain(worker *w, uint64_t id); /* NULL when out of memory */
void key_forget(key *k);
void keys_free(worker *w);
void requests_fail(worker *w);

/* channel.c */
bool op_place(op *o, uint64_t len); /* false when out of memory, after failing the operation */
void op_ask(op *o, piece *p, frame f, writer *body); /* sends a message, and awaits its answer */
void op_send_values(op *o);
void op_wait(op *o, void (*then)(op *o)); /* runs `then` at once if there is nothing to wait for */
void op_answered(op *o, piece *p);
piece *op_find_piece(op *o, uint32_t shard);
void call_start(op *o);
extern const endpoint_ops link_ops;

/* worker.c */
#define WHY_CALL UINT32_MAX
void stall_explained(worker *w, const char *text);

/* keys.c */
gkv_status op_check_fit(const op *o, fault *err);
gkv_status key_take_description(op *o, const frame *reply, reader *body, fault *err);
void lookup_start(op *o); /* makes the key known, or for a set creates it */
void init_start(op *o);
void delete_start(op *o);
void configure_start(op *o);
void set_start(op *o);

/* push.c */
gkv_status push_merge(op *o, fault *err);
bool push_is_sound(const op *o);
void push_start(op *o);
void collective_start(op *o);
void drain_start(op *o);
bool piece_next_frame(piece *p, const worker_link *c, frame *f,
                      slice *payload); /* true if its last */
bool piece_runs_ahead(const piece *p); /* of its operation's results, once its own come */

/* pull.c */
void pull_start(op *o);
void pull_values(op *o, void (*then)(op *o));
void op_expect_values(op *o, frame *asking);
void op_took_values(op *o);
slice result_destination(op *o, piece *p, const frame *f);
gkv_status result_take(op *o, piece *p, const frame *f, slice payload, fault *err);
uint8_t *key_base(const worker *w, key *k); /* NULL if it needs none */

/* consistency.c */
uint64_t request_tag(request *r); /* of what it writes; the group is in the upper half */
void pull_over(op *o); /* finishes or repeats the request's pulls, after the last of them */

/* rows.c */
gkv_status rows_check_fit(const op *o, fault *err);
gkv_status rows_merge(op *o,
                      fault *err); /* plans a push, which then needs nothing of the caller's */
slice rows_values(const op *o);
bool rows_place(op *o);                                  /* as op_place() */
void rows_ask(op *o, frame header, void (*then)(op *o)); /* plans and sends a pull, set or delete */
bool rows_next_frame(piece *p, const worker_link *c, frame *f, slice *payload);
gkv_status rows_take(op *o, piece *p, const frame *f, slice payload, fault *err);
void rows_drop_plan(op *o);

/* ring.c */
void ring_start(op *o);
