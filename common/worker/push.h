/* Contributing to rounds. */
#pragma once

#include "worker/send.h"

/* Whether its gradient is one that an optimizer and a codec can take. */
bool push_is_sound(const op *o);

void push_start(op *o);

/* Sends the operation's values to a round, and finishes it when that has closed. */
void contribute(op *o, frame header, bool skips);
