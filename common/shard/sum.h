/* Summing the contributions to a sync round: as they come, or held until their range closes. */
#pragma once

#include "shard/close.h"

/* Takes the values of a frame at the contribution's cursor. False when out of memory. */
bool sum_take(open_round *r, contribution *s, const frame *f, slice values);

/* The same for a frame whose values have not come. */
bool sum_owe(open_round *r, contribution *s, const frame *f, debt *d);

/* Finishes the sum of a range, as its gradient. False when out of memory. */
bool sum_reduce(open_round *r, range *next);

/* Only brings the values that are held into the sums. False when out of memory. */
bool sum_complete(open_round *r, const range *next);
