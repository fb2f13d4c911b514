/* The frames that wait for one connection, by priority. They hold references, not copies. */
#pragma once

#include "base/heap.h"
#include "wire/payload.h"

typedef struct outbox {
    scratch *tools;
    heap frames;
    uint64_t own_bytes; /* of headers and messages; values belong to their keys */
    uint64_t value_bytes;
    bool broken; /* a frame was lost for want of memory, so the connection must end */

    /* Told when there is something new to send. It must not send from within the call. */
    void (*wake)(void *arg);
    void *wake_arg;
} outbox;

/* How to pack a frame's values once the connection is ready for them. */
typedef struct packing {
    codec_id cast;
    bool zstd;
} packing;

/* Queues values at the frame's priority, and takes `payload`. */
void outbox_add_values(outbox *box, const frame *f, slice payload, packing how);

/* Queues a message ahead of all values, and finishes `body`, which may be NULL. */
void outbox_add(outbox *box, const frame *f, writer *body);

/* The caller gets the payload's reference. False if there is nothing. */
bool outbox_next(outbox *box, frame *f, slice *payload);

/* Whether values of this priority would go next. */
static inline bool outbox_yields_to(const outbox *box, int32_t priority)
{
    return box->frames.count == 0 || box->frames.entries[0].priority < priority;
}

void outbox_clear(outbox *box);

struct carrier;
void outbox_carry(struct carrier *c, outbox *box); /* the receiver's is empty */
