/* Every slot has a shadow, which is given copies of its changes and nothing else. The two must stay
 * equal, or else something has written to the slot behind slot_apply()'s back. */
#pragma once

#include <stdint.h>

/* A topic, woken when any slot takes a set. */
extern const char slot_takes_set;

/* The key's rounds up to that version have closed, so no slot may apply any more of them. */
void shadows_promise(uint64_t key, uint64_t version);
void shadows_forget_promises(void);
