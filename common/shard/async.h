/* consistency=async: each push takes effect as it comes. */
#pragma once

#include "shard/round.h"

/* Applies the values of a frame at the contribution's cursor. */
gkv_status async_take(open_round *r, contribution *s, const message *m, slice values, fault *err);

/* Counts and answers a rank's push, once all of it has come. */
gkv_status async_finish(open_round *r, uint32_t rank, fault *err);

/* After the members have changed. */
void async_find_laggards(open_round *r);

/* Whether a rank is too far ahead of the slowest to pull the key. */
bool async_holds_back(const part *p, const peer *puller);
