/* Closing a sync round, range by range, as its frontier moves. */
#pragma once

#include "shard/round.h"

/* The next range to close: what goes into it, and what comes out. */
typedef struct range {
    double weight;
    size_t input_count; /* in the shard's `inputs` */
    const held *only;   /* set if the one input is held values */
    update update;
} range;

/* Closes what a frame of this contribution has made ready, and lets go on what has waited for that.
 * May free the round, and a collective's part. */
gkv_status round_advance_after(open_round *r, contribution *s, fault *err);

/* After the members have changed. A failure must end the run. */
gkv_status rounds_reconsider(job *j, fault *err);

/* The range that begins there. It ends where any of its inputs does, which come in rank order. */
range range_at(open_round *r, uint64_t at);
gkv_status range_check(const open_round *r, const range *next, fault *err); /* that has weight */
void round_release_held(open_round *r, uint64_t end); /* of the range that ends there */

/* For the kinds of parts. A range is reduced, sunk and answered. */
gkv_status close_ranges(open_round *r, fault *err);
gkv_status sink_into_slot(open_round *r, range *next, fault *err);
