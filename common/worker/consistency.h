/* Making sure that a read mixes neither rounds nor batches.
 *
 * Each shard answers from one instant, but not from the same instant as the others. So the reader
 * compares: the parts of a key, and keys that were last written by the same group of keys, must
 * come from the same write. If not, it asks again for a version a little ahead, which the
 * shards catch as it goes by. The writer never waits. */
#pragma once

#include "worker/state.h"

/* The tag of what the request writes. Its group is in the upper half. */
uint64_t request_tag(request *r);

/* How the request is to begin its reads; and whether this one pins. */
read_phase request_first_phase(const request *r);
bool pull_pins(const op *o);

/* A pull has its answers, or has failed. After the last, the request's are finished or repeated. */
void pull_over(op *o);
