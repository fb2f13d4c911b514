/* A sum to which several senders add, each from its beginning and in order. */
#pragma once

#include "slot/array.h"
#include "wire/payload.h"

/* Adds the values of a frame at `at`, times `weight`. `*summed` is how far anyone has got. Where
 * they are the first to arrive they become the sums, if they can uncopied. False when out of
 * memory. */
bool partial_sum_add(array *sums, uint64_t *summed, const scratch *tools, reduce_op op, uint64_t at,
                     const frame *f, slice values, double weight);
