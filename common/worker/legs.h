/* A rank's side of relays: which parts of a round take the detour, and by whom. */
#pragma once

#include "worker/state.h"

/* Gives an operation that has its pieces and its header the legs that it needs, and starts them.
 * False when out of memory, after failing the operation. */
bool op_add_legs(op *o);

/* Adapts the header of a leg, or of a piece that has some. */
void detour_header(const piece *p, frame *f);
