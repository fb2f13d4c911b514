/* Cutting a tensor's values into frames, and putting results where they belong. */
#pragma once

#include "worker/send.h"

extern const cargo tensor_cargo;

/* The operations of that cargo, which collectives share. */
slice tensor_values(const op *o);
bool tensor_next_frame(piece *p, const worker_link *c, frame *f, slice *payload);
slice tensor_destination(op *o, piece *p, const frame *f);
gkv_status tensor_take(op *o, piece *p, const frame *f, slice payload, fault *err);

/* The elements that come back to a piece from its shard itself. */
span piece_wanted(const piece *p);

/* Whether a piece is ahead of its operation's results, once its own have begun to come. */
bool piece_runs_ahead(const piece *p);

/* Before asking for values, and when they have all come. */
void op_expect_values(op *o, frame *asking);
void op_took_values(op *o);

/* The copy of the key's value that pulled changes are added to, or NULL if it needs none. */
uint8_t *key_base(const worker *w, key *k);

static inline uint64_t op_first_wanted(const op *o)
{
    return o->args.flags & GKV_RANGE ? o->args.first : 0;
}
