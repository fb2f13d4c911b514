/* Rounds whose gradient is clipped by its norm over many keys.
 *
 * No shard sees all of that gradient, and shards do not talk to each other. So such a round closes
 * in two passes. The first only sums, and tells the ranks the part's sum of squares. Each rank
 * works out the same divisor from those of all parts, and once all have sent it, the second pass is
 * the closing of any round. */
#pragma once

#include "shard/round.h"

typedef struct clipping {
    squares sum;
    uint64_t measured; /* the first pass has got so far */
    bool told;
    uint32_t awaited; /* ranks, when they were last counted */
    double divisor;   /* 0 until one has come */
} clipping;

/* For each rank's first frame, which must agree with the others'. */
gkv_status clip_begin(open_round *r, const message *m, fault *err);

/* Does some of the first pass, as far as the frontier. GKV_E_PENDING if there is more. */
gkv_status clip_measure(open_round *r, fault *err);

/* Whether the second pass may begin, or has. */
bool clip_is_decided(open_round *r);

bool clip_awaits(const open_round *r, uint32_t rank);

gkv_status handle_clip(message *m, fault *err);

void clip_end(open_round *r); /* before it is freed */
