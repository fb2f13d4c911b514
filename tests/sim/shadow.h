/* Every slot has a shadow, which is given copies of its changes and nothing else. The two must stay
 * equal, or else something has written to the slot behind slot_apply()'s back. */
#pragma once

/* A topic, woken when any slot takes a set. */
extern const char slot_takes_set;
