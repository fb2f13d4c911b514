/* Telling a round's ranks what became of it. */
#pragma once

#include "shard/round.h"

/* The peer that waits for this rank's answer, if any. */
peer *round_listener(const open_round *r, uint32_t rank);

void round_send_skipped(const open_round *r, peer *to, const writer *ranks);

/* Sends the result of a range. False when out of memory. */
bool round_answer(open_round *r, update *u);
