/* The steps of an operation: which shards it goes to, and the frames that it sends them. */
#pragma once

#include "worker/finish.h"
#include "worker/link.h"

/* What an operation carries, and so how it is cut into frames and put together again. */
typedef struct cargo {
    uint8_t push_type;

    /* Makes one of a request's pushes of a key, and gives the values that this sends. */
    gkv_status (*merge)(op *o, fault *err);
    slice (*values)(const op *o);

    /* Makes the pieces of a push. False when out of memory, after failing the operation. */
    bool (*place)(op *o);

    /* Gives a piece's next frame, and says whether it is the last. */
    bool (*next_frame)(piece *p, const worker_link *c, frame *f, slice *payload);

    /* Where the payload of a result may be read to, if anywhere; and takes its values. */
    slice (*destination)(op *o, piece *p, const frame *f);
    gkv_status (*take)(op *o, piece *p, const frame *f, slice payload, fault *err);
} cargo;

/* These make the operation's pieces, and fail as a cargo's `place` does: from the first of the
 * worker's `spans`, where a key of that spec lies, and on so many shards. */
bool op_place_on(op *o, size_t count);
bool op_place_as(op *o, const key_spec *spec);
bool op_place(op *o); /* as its own key */
bool op_place_on_first(op *o, uint32_t shards);

piece *op_find_piece(op *o, uint32_t shard);

void op_ask(op *o, piece *p, frame f, writer *body); /* sends a message, and awaits its answer */
void op_send_values(op *o, const frame *header);
extern const flow_ops piece_flow;

/* Runs `then` once all is sent and answered, which may be at once. */
void op_wait(op *o, void (*then)(op *o));

/* After something of it has been sent or answered. */
void op_progress(op *o);

/* Gives the header of a piece's next frame. False if that is all that there is to send. */
bool piece_next_header(piece *p, frame *f);

void call_start(op *o);
