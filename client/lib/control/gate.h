/* What must happen before a request may write, and before it counts as done.
 *
 * An observer's write begins on every slot, where it learns the job's condition, and completes only
 * when every slot has been told that it is whole. A rank's first write waits until every slot knows
 * that the job has been updated, so that a crash of the one that has the key cannot hide that.
 *
 * Requests may be submitted from anywhere, so all of this is done on the loop, without blocking. */
#pragma once

#include "base/list.h"
#include "roster/condition.h"

typedef enum gate_phase {
    GATE_SHUT,
    GATE_ASKING, /* calls are under way, before or after the writes */
    GATE_OPEN,
} gate_phase;

typedef struct gate {
    gate_phase phase;
    list queued;   /* requests that the worker has yet to get */
    size_t active; /* writes that it has */
    list finished; /* and that wait for their confirmation */

    /* Of an observer's present write. */
    condition found;
    bool looked_twice;
    bool alone;
    bool joined; /* by every slot, before anything was written */
    int holds;
    uint64_t id;
    uint32_t news; /* CONFIRM_ flags for its end */

    /* A reconnection found another job, and no request has yet been refused for that. */
    bool job_replaced;

    _Atomic bool announced; /* a rank need not wait any more */
} gate;

/* What a request means to the gate. */
typedef struct intent {
    job_action action;
    bool creates;
    int holds;   /* 1 keeps the write from ending, and -1 undoes that */
    bool active; /* it is counted as that */
} intent;

void gate_init(gate *g); /* again for a new worker, once it is idle */

struct request;
intent gate_intent_of(const gkv *kv, const struct request *r);

/* With the loop held. The first gives the request to the worker, now or later. The second says
 * whether one that the worker has completed is done; if not, it is completed again later. */
void gate_admit(gkv *kv, gkv_request *r);
bool gate_lets_out(gkv *kv, gkv_request *r);

void gate_cancel_all(gkv *kv);
bool gate_is_idle(const gkv *kv);

/* For an observer's calls that change a job: they go between these two. The first fails if the
 * job's condition forbids the action, and otherwise leaves that in the gate's `found`. The second
 * ends the write, with `news`, and gives `status` unless that is GKV_OK. */
gkv_status gate_hold(gkv *kv, job_action action, fault *err);
gkv_status gate_release(gkv *kv, uint32_t news, gkv_status status, fault *err);
