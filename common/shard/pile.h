/* Turns the pushes of a table's round into new values of the rows that they name. Each row's
 * gradients are summed in rank order, so the bits never depend on the order of arrival. */
#pragma once

#include "shard/round.h"

/* Applies the finished ones of these contributions as one update, and drops their rows.
 * GKV_E_PENDING if there is more to do, by the same call again. */
gkv_status pile_apply(open_round *r, contribution *all, size_t count, uint64_t step, fault *err);

void pile_free(struct pile *all); /* accepts NULL */

/* Whether it has written some rows. */
bool pile_has_written(const struct pile *all);
