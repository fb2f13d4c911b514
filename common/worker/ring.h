/* The textbook ring, for comparison with the direct algorithm.
 *
 * In each of 2 (N - 1) steps a rank passes one segment to its right neighbour and gets one from its
 * left. A step is an ordinary collective between two ranks, on the receiver's own shard: a sum for
 * the first N - 1 steps, and then a copy. */
#pragma once

#include "worker/state.h"

void ring_start(op *o);
