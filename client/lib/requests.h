/* Requests, on their way from a caller's thread to the worker and back. */
#pragma once

#include "client/lib/client.h"

struct gkv_request {
    request core;
    gkv *kv;
    list link; /* in the driver's inbox, at the gate, and later among the completed */
    _Atomic unsigned refs, state;
    intent intent;
    void (*after)(gkv_request *r); /* the library's own callback, which comes first */
    gkv_callback callback;
    void *callback_arg;
};

gkv_status request_new(gkv *kv, const gkv_op *ops, size_t count, size_t op_size, gkv_request **out,
                       fault *err);
gkv_status request_new_blank(gkv *kv, int kind, size_t count, gkv_request **out, fault *err);
gkv_status request_execute(gkv_request *r, fault *err); /* submits and waits, and frees nothing */
void request_submit(gkv_request *r);
void request_submit_held(gkv_request *r); /* by the thread that holds the loop */

gkv_request *request_share(gkv_request *r); /* a further handle */

/* Completes a request that no worker has got, from any thread, and takes the handle. `why` is NULL
 * if all went well. */
void request_conclude(gkv_request *r, const fault *why);

/* Waits until every earlier operation has finished, or has been sent to a round. */
gkv_status settle_requests(gkv *kv, fault *err);

/* For the loop. */
void request_accept(void *arg, list *item);
void request_hand_over(gkv *kv, gkv_request *r); /* to the worker, past the gate */
void requests_complete(gkv *kv);
