/* When an operation may start.
 *
 * A request first resolves: every key that it names becomes known, and every tensor is checked
 * against its key. Only then is it launched, so that a bad batch changes nothing. */
#pragma once

#include "worker/state.h"

/* Starts what can start. Every entry into the worker ends with it. */
void worker_settle(worker *w);

/* Checks the operation against its key, which is known. The last of a request launches it. */
void op_resolve(op *o);
