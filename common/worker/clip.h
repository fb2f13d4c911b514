/* Clipping by the norm over a request's keys: see shard/clip.h. */
#pragma once

#include "worker/state.h"

/* Whether the push, and those that count as it, can be clipped as they ask. */
gkv_status clip_check(const op *o, fault *err);

/* Once a push that is clipped has its pieces. */
void clip_expect(op *o);

/* Takes a shard's sum of squares. After the request's last, tells every shard the divisor. */
gkv_status clip_take(piece *p, reader *body, fault *err);
