/* A merge: one strand of one round, as a relay sums it and hands its results back.
 *
 * Its *inflows* are the ranks of the relay's group, and if it sums for everyone, a relay of each
 * other group. Once each has made an offer or is excused, the sum goes on as far as all have sent.
 */
#pragma once

#include "worker/relay.h"

gkv_status merge_take_offer(worker_link *c, const frame *f, slice payload, fault *err);
gkv_status merge_take_share(worker_link *c, const frame *f, slice payload, fault *err);

/* After a rank has been excused. */
gkv_status merges_reconsider(worker *w, fault *err);
void merges_free(relay *r); /* accepts NULL */
