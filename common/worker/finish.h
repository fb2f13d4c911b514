/* How operations and requests end.
 *
 * A request completes when nothing refers to the caller's tensors any more. Each of its operations
 * holds that loan until it finishes or detaches, and so does each frame that is still being written
 * from a tensor or read into one. The request is released once its operations have finished too. */
#pragma once

#include "worker/key.h"

/* Begins the loan, for the caller and for each operation. */
void request_lend(request *r);

/* Keep a request from being released while its operations are gone through. */
void request_hold(request *r);
void request_let_go(request *r);

/* Whether its end is up to other ranks. */
bool op_awaits_round(const op *o);

void op_sent(op *o); /* its values are all on their way */
void op_stop_lending(op *o);
void op_drop_pieces(op *o); /* and what the shards keep for them */
void op_finish(op *o);      /* may release its request */

void op_note_failure(op *o, const fault *why);
void op_fail(op *o, const fault *why); /* notes it and finishes */
void op_fail_no_memory(op *o);         /* and fails the worker */

void request_fail_unstarted(request *r, const fault *why);
void requests_fail(worker *w); /* all of them, once the worker has failed */
