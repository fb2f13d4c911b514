/* A session: one client's connection to a slot, which outlasts the server that it began on.
 *
 * Both ends count the frames and keep those that they have sent, until the other has acknowledged
 * them. A primary acknowledges a frame, and lets one go out, only once its backup has had the
 * event. So after a takeover each end can send the other exactly what it lacks. */
#pragma once

#include "base/map.h"
#include "shard/shard.h"
#include "wire/carrier.h"
#include "wire/messages.h"

/* Whether a frame's values may be left out of the log. Its sender then keeps it until it is told.
 */
static inline bool may_become_debt(const frame *f)
{
    return (f->type == FRAME_PUSH || f->type == FRAME_BUNDLE) && f->len_bytes >= 2 * KIB;
}

typedef struct output {
    struct output *next;
    frame frame;
    slice payload;
} output;

typedef enum presence {
    SESSION_ABSENT,
    SESSION_WELCOMED, /* it has a connection, which its client may have given up */
    SESSION_PAYING,   /* its client has been asked for its debts */
    SESSION_OPEN,
    SESSION_DISMISSED, /* its client is to look for the slot again */
} presence;

typedef struct session {
    struct replica *replica;
    list link, in_eager, in_changed;
    uint64_t id;
    identity who;
    grant rights;
    char address[ADDRESS_TEXT_BYTES];
    uint64_t timeout_us;
    endpoint shard_end;

    uint64_t inputs;
    output *first_output, *last_output; /* those that the client has not acknowledged */
    uint64_t outputs, acked_outputs, kept_bytes;
    map debts;      /* by the frame's number */
    writer settled; /* numbers that the client has yet to be told of; in a backup, the primary */

    /* The rest is a primary's. */
    presence presence;
    uint64_t absent_since_us;
    bool has_spoken; /* on this connection */
    void (*wake)(void *arg);
    void *wake_arg;
    output *unsent;
    uint64_t sent_outputs, unsent_bytes;
    uint64_t safe_inputs, safe_outputs; /* that a takeover would not lose */
    uint64_t free_inputs;               /* none of which is a debt */
    bool owes_ack, owes_farewell;
    fault ending; /* unless it is GKV_OK, the connection is to end, or has */
} session;
