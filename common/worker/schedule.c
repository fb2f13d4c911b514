#include "worker/schedule.h"

#include "worker/collective.h"
#include "worker/consistency.h"
#include "worker/finish.h"
#include "worker/keys.h"
#include "worker/merge.h"
#include "worker/pull.h"
#include "worker/push.h"
#include "worker/rows.h"
#include "worker/tensor.h"

#include <string.h>

/* Of gradients that gkv_push() has copied so as not to wait for an open round. */
#define MOST_COPIED_BYTES (256 * MIB)

/* ---- Launching ---- */

/* Even the copy of an empty tensor has an owner, which tells it from a push of nothing. */
static bool copy_source(const op *o, slice *copy)
{
    if (copy->owner != &o->request->loan)
        return buffer_ref(copy->owner) != NULL;
    if (!slice_new(worker_of(o)->tools.pool, o->source.len, copy))
        return false;
    if (copy->len > 0)
        memcpy(copy->data, o->source.data, copy->len);
    return true;
}

static void detach(op *o)
{
    worker *w = worker_of(o);
    slice copy = o->cargo->values(o);
    if (o->source.owner == &o->request->loan && key_head(o->key) != o &&
        w->copied_bytes + copy.len <= MOST_COPIED_BYTES && copy_source(o, &copy)) {
        slice_drop(&o->source);
        o->source = copy;
        o->holds |= HOLDS_COPY;
        w->copied_bytes += copy.len;
    }
    for (op *each = o; each; each = each->next_merged)
        op_stop_lending(each);
}

static bool can_detach(const op *o)
{
    for (; o; o = o->next_merged)
        if (!(o->args.flags & GKV_DETACH))
            return false;
    return true;
}

/* Whether its key has been looked up since it was made, and so may have become another. */
static bool key_is_newer(const op *o)
{
    return o->key->learned_serial >= o->request->serial;
}

static void launch(request *r)
{
    worker *w = r->worker;
    fault why;
    for (op *o = r->ops; r->pushes && r->error.status == GKV_OK && o < r->ops + r->count; o++) {
        if (!op_pushes(o) || o->state == OP_MERGED)
            continue;
        if ((key_is_newer(o) && op_check_fit(o, &why) != GKV_OK) ||
            o->cargo->merge(o, &why) != GKV_OK)
            op_note_failure(o, &why);
        else if (!r->skips)
            r->skips = !push_is_sound(o);
    }
    if (r->error.status != GKV_OK) {
        request_fail_unstarted(r, &r->error);
        return;
    }
    r->batch = r->pushes || r->sets ? request_tag(r) : 0;
    r->reading = request_first_phase(r);
    EACH_OP (o, r) {
        if (!op_is_pending(o))
            continue;
        if (o->kind == OP_CALL)
            call_start(o);
        else
            key_nudge(w, o->key);
        /* With nobody else to wait for, the round might as well be over when the call returns. */
        if (op_pushes(o) && w->size > 1 && can_detach(o))
            detach(o);
    }
}

/* The request must be held, since a failed launch finishes its operations. */
static void count_resolved(request *r)
{
    if (--r->unresolved == 0)
        launch(r);
}

void op_resolve(op *o)
{
    request *r = o->request;
    if (o->checked)
        return;
    o->checked = true;
    fault why;
    if (!o->failed && op_check_fit(o, &why) != GKV_OK)
        op_note_failure(o, &why);
    request_hold(r);
    count_resolved(r);
    request_let_go(r);
}

/* Whether it does not fit what was known of its key before it was made, which may be out of date.
 */
static bool doubts_key(const op *o)
{
    fault unused;
    return !o->checked && key_head(o->key) == o && !key_is_newer(o) &&
           op_check_fit(o, &unused) != GKV_OK;
}

static void key_resolve_ops(key *k)
{
    /* A failed launch takes operations out of the queue, so start again after one. */
    for (op *o = key_head(k);
         o && o->kind != GKV_INIT && o->kind != GKV_DELETE && !doubts_key(o);) {
        size_t users = k->users;
        op_resolve(o);
        o = users == k->users ? LIST_AFTER(&k->ops, o, op, in_key) : key_head(k);
    }
}

/* ---- Starting ---- */

/* A barrier cannot wait for what is queued behind an open round: that round may wait for it. */
static bool must_precede(const op *o, const op *fence)
{
    if (!op_is_pending(o) || !o->key || o->key == fence->key || o->args.flags & GKV_NEWER)
        return false;
    const op *head = key_head(o->key);
    bool sent = o->state == OP_RUNNING && o->step.unsent == 0;
    if (op_awaits_round(o) && sent)
        return false;
    if (fence->kind != GKV_BARRIER)
        return true;
    bool writes = op_pushes(o) || o->kind == GKV_SET || o->kind == GKV_DELETE;
    return writes && (head == o || !op_awaits_round(head));
}

static bool fence_passable(op *fence)
{
    worker *w = worker_of(fence);
    if (w->fence != fence) {
        w->fence = fence;
        LIST_EACH (request, r, &w->requests, link)
            EACH_OP (o, r)
                if (r->serial < fence->request->serial && must_precede(o, fence)) {
                    o->holds |= HOLDS_FENCE;
                    fence->step.unsent++;
                }
    }
    if (fence->step.unsent == 0)
        w->fence = NULL;
    return fence->step.unsent == 0;
}

static void start(op *o)
{
    static void (*const starts[])(op *) = {
        [GKV_INIT] = init_start,
        [GKV_PUSH] = push_start,
        [GKV_PULL] = pull_start,
        [GKV_PUSHPULL] = push_start,
        [GKV_SET] = set_start,
        [GKV_DELETE] = delete_start,
        [GKV_CONFIGURE] = configure_start,
        [GKV_ALLREDUCE] = allreduce_start,
        [GKV_BROADCAST] = broadcast_start,
        [GKV_BARRIER] = collective_start,
        [GKV_DRAIN] = drain_start,
        [GKV_REDUCE_SCATTER] = reduce_scatter_start,
        [GKV_ALLGATHER] = allgather_start,
        [GKV_SEND] = send_or_receive_start,
        [GKV_RECEIVE] = send_or_receive_start,
        [OP_GATHER] = gather_start,
    };
    o->state = OP_RUNNING;
    bool fitted = (op_pushes(o) || o->kind == GKV_PULL) && !key_is_newer(o);
    fault why;
    if (o->kind == OP_SETTLE) {
        op_finish(o);
    } else if (fitted || op_check_fit(o, &why) == GKV_OK) {
        starts[o->kind](o);
    } else if (op_pushes(o)) {
        /* The key was replaced after the request was checked, and the rest of it may have gone. */
        worker_fail(worker_of(o), &why, 0);
    } else if (o->kind == GKV_PULL) {
        op_note_failure(o, &why);
        pull_over(o);
    } else {
        op_fail(o, &why);
    }
}

static bool needs_key(const op *o)
{
    return op_pushes(o) || o->kind == GKV_PULL || o->kind == GKV_SET || o->kind == GKV_CONFIGURE;
}

static void advance(worker *w, key *k)
{
    op *o = key_head(k);
    if (!o) {
        if (k->users == 0 && !k->known && !k->residual && !k->has_priority)
            key_free(w, k);
    } else if (o->state != OP_QUEUED) {
        return;
    } else if (needs_key(o) && (!k->known || doubts_key(o))) {
        o->state = OP_LOOKING_UP;
        lookup_start(o);
    } else if (!o->checked) {
        key_nudge(w, k);
        key_resolve_ops(k);
    } else if (o->request->unresolved == 0 && (!op_is_fence(o) || fence_passable(o))) {
        start(o);
    }
}

void worker_settle(worker *w)
{
    if (w->settling)
        return;
    w->settling = true;
    for (key *k; !worker_failure(w) && (k = LIST_POP(&w->ready, key, in_ready));)
        advance(w, k);
    if (worker_failure(w)) {
        requests_fail(w);
        merges_free(w->relay); /* whose sums may be in pages of this rank's shard */
    }
    w->settling = false;
}

/* ---- Submitting ---- */

static gkv_status check_role(const worker *w, const op *o, fault *err)
{
    bool takes_part = op_pushes(o) || op_is_collective(o) || o->kind == GKV_DRAIN;
    if (takes_part && w->config.observer)
        return fault_set(err, GKV_E_UNSUPPORTED, "role=observer cannot %s: it is not part of a run",
                         op_verb(o));
    if (takes_part && w->draining && !o->cargo)
        return fault_set(err, GKV_E_INVALID, "cannot %s while this rank drains", op_verb(o));
    return op_is_collective(o) ? collective_check(w, o, err) : GKV_OK;
}

/* Chains a push to an earlier one of its key in the same request, if there is one. */
static bool merge_push(op *o, key *k)
{
    if (k->pushed_by == o->request->serial) {
        o->state = OP_MERGED;
        k->last_push->next_merged = o;
    }
    k->last_push = o;
    k->pushed_by = o->request->serial;
    return o->state == OP_MERGED;
}

static bool enqueue(worker *w, op *o)
{
    if (op_is_transfer(o))
        transfer_address(o);
    key *k = o->kind == OP_CALL ? NULL : key_obtain(w, o->id);
    if (!k)
        return o->kind == OP_CALL;
    o->key = k;
    if (!o->cargo)
        o->cargo = op_has_rows(o)        ? &rows_cargo
                   : op_is_collective(o) ? &collective_cargo
                                         : &tensor_cargo;
    k->pushed_serial = op_pushes(o) ? o->request->serial : k->pushed_serial;
    if (op_pushes(o) && merge_push(o, k))
        return true;
    list_append(&k->ops, &o->in_key);
    k->users++;
    k->declarations += o->kind == GKV_INIT || o->kind == GKV_DELETE;
    w->draining |= o->kind == GKV_DRAIN;
    o->checked = !needs_key(o);
    o->request->unresolved += !o->checked;
    o->request->unread += o->kind == GKV_PULL;
    o->request->pushes |= op_pushes(o);
    o->request->sets |= o->kind == GKV_SET;
    if (op_is_clipped(o))
        o->request->norm->unmeasured++;
    if (o->args.in.dtype && !o->args.stream)
        o->source = (slice){buffer_ref(&o->request->loan), o->args.in.data,
                            o->args.in.len * dtype_size(o->args.in.dtype)};
    key_nudge(w, k);
    return true;
}

static gkv_status admit(worker *w, request *r, fault *err)
{
    if (worker_failure(w)) {
        *err = w->failure;
        return err->status;
    }
    EACH_OP (o, r)
        if (check_role(w, o, err) != GKV_OK)
            return op_explain(o, err);
    EACH_OP (o, r)
        if (!enqueue(w, o))
            return fault_no_memory(err);
    EACH_OP (o, r)
        if (o->key && o->state != OP_MERGED && o->key->known && o->key->declarations == 0 &&
            !doubts_key(o))
            op_resolve(o);
    return GKV_OK;
}

void worker_submit(worker *w, request *r, uint64_t now_us)
{
    w->now_us = r->submitted_us = r->patient_since_us = now_us;
    r->worker = w;
    r->serial = ++w->next_serial;
    list_append(&w->requests, &r->link);
    request_lend(r);
    request_hold(r);
    r->unresolved = 1;

    bool nested = w->settling;
    w->settling = true;
    fault why;
    if (admit(w, r, &why) == GKV_OK)
        count_resolved(r);
    else
        request_fail_unstarted(r, &why);
    w->settling = nested;
    buffer_unref(&r->loan);
    request_let_go(r);
    worker_settle(w);
}
