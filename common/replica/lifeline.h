/* A client's side of a session (see session.h). It stands between a worker's link and one
 * connection after another, and the worker notices nothing of a change but the time that it takes.
 */
#pragma once

#include "base/buffer.h"
#include "wire/endpoint.h"
#include "wire/hello.h"

typedef struct lifeline lifeline;

/* A connection has ended. Then attach another, if the session `can_go_on`, or give up. */
typedef void lifeline_loss_fn(void *arg, const fault *why, bool can_go_on);

/* `buffers` must outlive it. NULL when out of memory. */
lifeline *lifeline_new(pool *buffers, lifeline_loss_fn *lost, void *arg);
void lifeline_free(lifeline *l); /* once it has no connection; accepts NULL */

/* The `wake` of the worker's link, whose end it is then given. */
void lifeline_wake(void *arg);
void lifeline_serve(lifeline *l, endpoint worker_end);

/* Says in an errand how far the session has got. */
void lifeline_describe(const lifeline *l, errand *e);

/* Gives its end of a connection whose hello has had that errand. */
endpoint lifeline_attach(lifeline *l, void (*wake)(void *arg), void *wake_arg);

/* Tells the worker that its link has ended. */
void lifeline_give_up(lifeline *l, const fault *why, uint64_t now_us);
