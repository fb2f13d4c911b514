/* Operations that wait on a part: for their own frames, for other ranks or for a version. */
#pragma once

#include "shard/chore.h"
#include "shard/row_frames.h"

typedef enum waiter_kind {
    WAIT_DECLARE,
    WAIT_CREATE,
    WAIT_SET,
    WAIT_PULL,
    WAIT_ROWS, /* for the rest of its frames */
    WAIT_TURN, /* it is a chore, or in the queue of a view */
} waiter_kind;

typedef struct waiter {
    waiter_kind kind;
    peer *peer;
    part *part;
    list in_part, in_job, in_peer;
    frame asked;
    uint64_t since_us;
    row_frames rows;
    row_progress progress;
    chore chore;
    struct pin *answer; /* that is being made */
    union {
        part_info declared; /* its name is not kept */
        pull_request pull;
        struct {
            array value;
            uint64_t cursor, reserved_bytes;
            bool whole;
        } set;
        struct {
            double min, max;
        } histogram;
    };
} waiter;

waiter *waiter_new(waiter_kind kind, peer *from, part *p, const frame *asked);
waiter *waiter_find(const part *p, waiter_kind kind, const peer *from); /* NULL: from anyone */
void waiter_become(waiter *w, waiter_kind kind);
void waiter_free(waiter *w);

/* Drops a peer's waiters unanswered, and the keys that it was creating. */
void waiters_forget(job *j, const peer *p);

/* After the members have changed. */
void waiters_reconsider(job *j);
