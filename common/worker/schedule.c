/* When an operation may start, and when its request is over.
 *
 * A request first resolves: every key that it names becomes known, and every tensor is checked
 * against its key. Only then is it launched, so that a bad batch changes nothing. */
#include "worker/state.h"

#include <stdlib.h>

/* Of gradients that gkv_push() has copied so as not to wait for an open round. */
#define MOST_COPIED_BYTES (256 * MIB)

#define EACH_OP(o, r) for (op * (o) = (r)->ops; (o) < (r)->ops + (r)->count; (o)++)

/* ---- Keys ---- */

key *key_obtain(worker *w, uint64_t id)
{
    key *k = map_get(&w->keys, id);
    if (k)
        return k;
    k = pool_alloc(w->tools.pool, sizeof *k);
    if (!k || !map_put(&w->keys, id, k)) {
        pool_release(k);
        return NULL;
    }
    k->id = id;
    list_init(&k->ops);
    list_init(&k->in_ready);
    list_append(&w->all_keys, &k->link);
    return k;
}

void key_forget(key *k)
{
    free(k->residual);
    free(k->base);
    k->residual = NULL;
    k->base = NULL;
    k->known = k->has_base = false;
}

static void key_free(worker *w, key *k)
{
    key_forget(k);
    map_remove(&w->keys, k->id);
    list_remove(&k->link);
    list_remove(&k->in_ready);
    pool_release(k);
}

void keys_free(worker *w)
{
    LIST_EACH (key, k, &w->all_keys, link)
        key_free(w, k);
    map_fini(&w->keys);
}

static op *head_of(const key *k)
{
    return LIST_HEAD_OF(&k->ops, op, in_key);
}

static void key_nudge(worker *w, key *k)
{
    if (list_empty(&k->in_ready))
        list_append(&w->ready, &k->in_ready);
}

/* ---- The end of operations and requests ---- */

static void release_if_over(request *r)
{
    if (r->unfinished == 0 && !r->loan.returned) {
        list_remove(&r->link);
        r->released(r);
    }
}

static void loan_returned(buffer *loan)
{
    request *r = CONTAINER_OF(loan, request, loan);
    loan->returned = NULL;
    r->reported(r);
    release_if_over(r);
}

static void stop_lending(op *o)
{
    if (o->lending) {
        o->lending = false;
        buffer_unref(&o->request->loan);
    }
}

static void unfence(op *o)
{
    worker *w = worker_of(o);
    if (o->fenced && --w->fence->unsent == 0)
        key_nudge(w, w->fence->key);
    o->fenced = false;
}

static void drop_source(op *o)
{
    worker_of(o)->copied_bytes -= o->copied ? o->source.len : 0;
    o->copied = false;
    slice_drop(&o->source);
}

/* Whether its end is up to other ranks. */
static bool awaits_round(const op *o)
{
    return (op_pushes(o) && o->key->spec.consistency == CONSISTENCY_SYNC) || op_is_collective(o);
}

void op_sent(op *o)
{
    if (awaits_round(o))
        unfence(o);
    drop_source(o);
}

void op_note_failure(op *o, const fault *why)
{
    request *r = o->request;
    o->failed = true;
    /* Once it is reported, the request's outcome is the caller's to read. */
    if (r->error.status == GKV_OK && r->loan.returned)
        r->error = *why;
}

void op_fail(op *o, const fault *why)
{
    op_note_failure(o, why);
    op_finish(o);
}

void op_fail_no_memory(op *o)
{
    fault why;
    fault_format(&why, GKV_E_MEMORY, "out of memory");
    op_note_failure(o, &why);
    /* Other ranks may be waiting for it. */
    worker_fail(worker_of(o), &why, 0);
}

void op_step_aside(op *o)
{
    list_remove(&o->in_key);
    key_nudge(worker_of(o), o->key);
}

void op_requeue(op *o, bool last)
{
    op_step_aside(o);
    const op *head = head_of(o->key);
    list *queue = &o->key->ops;
    list_append(last || !head   ? queue
                : head->running ? head->in_key.next
                                : queue->next,
                &o->in_key);
    o->running = false;
}

void op_finish(op *o)
{
    request *r = o->request;
    worker *w = r->worker;
    if (o->finished)
        return;
    o->finished = true;
    for (op *merged = o->next_merged; merged; merged = merged->next_merged) {
        merged->finished = true;
        r->unfinished--;
        stop_lending(merged);
    }
    if (o->key) {
        unfence(o);
        op_step_aside(o);
        o->key->users--;
        o->key->declarations -= o->kind == GKV_INIT || o->kind == GKV_DELETE;
    }
    if (o->kind == OP_CALL)
        map_remove(&w->calls, o->call.frame.call);
    w->draining &= o->kind != GKV_DRAIN || !o->key;
    list_remove(&o->in_flight);
    pool_release(o->pieces);
    o->pieces = NULL;
    rows_drop_plan(o);
    drop_source(o);
    stop_lending(o);
    r->unfinished--;
    release_if_over(r);
}

static void fail_unstarted(request *r, const fault *why)
{
    r->unfinished++; /* so that it outlasts this loop */
    EACH_OP (o, r)
        if (!o->merged && !o->running)
            op_fail(o, why);
    r->unfinished--;
    release_if_over(r);
}

void requests_fail(worker *w)
{
    if (w->fence) {
        LIST_EACH (request, r, &w->requests, link)
            EACH_OP (o, r)
                o->fenced = false;
        w->fence = NULL;
    }
    /* A ring's operation lasts until its step, a later request, has given the tensor back. So
     * failing one request can release earlier ones, but never the next. */
    LIST_EACH (request, r, &w->requests, link) {
        EACH_OP (o, r)
            o->running &= o->in_ring;
        fail_unstarted(r, &w->failure);
    }
}

/* ---- Launching ---- */

/* Even the copy of an empty tensor has an owner, which tells it from a push of nothing. */
static bool copy_source(const op *o, slice *copy)
{
    if (o->plan)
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
    slice copy = o->plan ? rows_values(o) : o->source;
    if (o->source.owner == &o->request->loan && head_of(o->key) != o &&
        w->copied_bytes + copy.len <= MOST_COPIED_BYTES && copy_source(o, &copy)) {
        slice_drop(&o->source);
        o->source = copy;
        o->copied = true;
        w->copied_bytes += copy.len;
    }
    for (op *each = o; each; each = each->next_merged)
        stop_lending(each);
}

static bool can_detach(const op *o)
{
    for (; o; o = o->next_merged)
        if (!(o->args.flags & GKV_DETACH))
            return false;
    return true;
}

static void launch(request *r)
{
    worker *w = r->worker;
    fault why = {0};
    EACH_OP (o, r) {
        if (r->error.status != GKV_OK || !op_pushes(o) || o->merged)
            continue;
        if (push_merge(o, &why) != GKV_OK)
            op_note_failure(o, &why);
        else if (!r->skips)
            r->skips = !push_is_sound(o);
    }
    if (r->error.status != GKV_OK) {
        fail_unstarted(r, &r->error);
        return;
    }
    r->batch = request_tag(r);
    EACH_OP (o, r) {
        if (o->merged || o->finished)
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
    if (o->resolved)
        return;
    o->resolved = true;
    fault why;
    for (op *each = o; each && !o->failed; each = each->next_merged)
        if (op_check_fit(each, &why) != GKV_OK)
            op_note_failure(o, &why);
    r->unfinished++;
    count_resolved(r);
    r->unfinished--;
    release_if_over(r);
}

void key_resolve_ops(key *k)
{
    /* A failed launch takes operations out of the queue, so start again after one. */
    for (op *o = head_of(k); o && o->kind != GKV_INIT && o->kind != GKV_DELETE;) {
        size_t users = k->users;
        op_resolve(o);
        o = users == k->users ? LIST_AFTER(&k->ops, o, op, in_key) : head_of(k);
    }
}

/* ---- Starting ---- */

/* A barrier cannot wait for what is queued behind an open round: that round may wait for it. */
static bool must_precede(const op *o, const op *fence)
{
    if (o->finished || o->merged || !o->key || o->key == fence->key || o->args.flags & GKV_NEWER)
        return false;
    const op *head = head_of(o->key);
    bool sent = o->running && o->unsent == 0 && o->resolved && !o->in_ring;
    if (awaits_round(o) && sent)
        return false;
    if (fence->kind != GKV_BARRIER)
        return true;
    bool writes = op_pushes(o) || o->kind == GKV_SET || o->kind == GKV_DELETE;
    return writes && (head == o || !awaits_round(head));
}

static bool fence_passable(op *fence)
{
    worker *w = worker_of(fence);
    if (w->fence != fence) {
        w->fence = fence;
        LIST_EACH (request, r, &w->requests, link)
            EACH_OP (o, r)
                if (r->serial < fence->request->serial && must_precede(o, fence)) {
                    o->fenced = true;
                    fence->unsent++;
                }
    }
    if (fence->unsent == 0)
        w->fence = NULL;
    return fence->unsent == 0;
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
        [GKV_ALLREDUCE] = collective_start,
        [GKV_BROADCAST] = collective_start,
        [GKV_BARRIER] = collective_start,
        [GKV_DRAIN] = drain_start,
    };
    o->running = true;
    fault why;
    if (o->kind == OP_SETTLE) {
        op_finish(o);
    } else if (op_check_fit(o, &why) == GKV_OK) {
        starts[o->kind](o);
    } else if (op_pushes(o)) {
        /* The key was replaced after the request was checked, and the rest of it may have gone. */
        worker_fail(worker_of(o), &why, 0);
    } else if (o->kind == GKV_PULL) {
        op_note_failure(o, &why);
        op_step_aside(o);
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
    op *o = head_of(k);
    if (!o) {
        if (k->users == 0 && !k->known && !k->residual && !k->has_priority)
            key_free(w, k);
    } else if (o->running) {
        return;
    } else if (needs_key(o) && !k->known) {
        o->running = true;
        lookup_start(o);
    } else if (!o->resolved) {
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
    if (worker_failure(w))
        requests_fail(w);
    w->settling = false;
}

/* ---- Submitting ---- */

static gkv_status check_role(const worker *w, const op *o, fault *err)
{
    bool takes_part = op_pushes(o) || op_is_collective(o) || o->kind == GKV_DRAIN;
    if (takes_part && w->config.observer)
        return fault_set(err, GKV_E_UNSUPPORTED, "role=observer cannot %s: it is not part of a run",
                         op_verb(o));
    if (takes_part && w->draining && o->pair[0] == RANK_ANY)
        return fault_set(err, GKV_E_INVALID, "cannot %s while this rank drains", op_verb(o));
    if (o->kind != GKV_BROADCAST)
        return GKV_OK;
    if (o->args.root < 0 || (uint32_t)o->args.root >= w->size)
        return fault_set(err, GKV_E_INVALID, "root %d is not one of the %u ranks", o->args.root,
                         w->size);
    bool is_root = (uint32_t)o->args.root == w->rank;
    if (!(is_root ? o->args.in.dtype : o->args.out.dtype) && !o->declines)
        return fault_set(err, GKV_E_INVALID, "rank %u needs an %s", w->rank,
                         is_root ? "input" : "output");
    return GKV_OK;
}

/* Chains a push to an earlier one of its key in the same request, if there is one. */
static bool merge_push(op *o, key *k)
{
    o->merged = k->pushed_by == o->request->serial;
    if (o->merged)
        k->last_push->next_merged = o;
    k->last_push = o;
    k->pushed_by = o->request->serial;
    return o->merged;
}

static bool enqueue(worker *w, op *o)
{
    key *k = o->kind == OP_CALL ? NULL : key_obtain(w, o->id);
    if (!k)
        return o->kind == OP_CALL;
    o->key = k;
    k->pushed_serial = op_pushes(o) ? o->request->serial : k->pushed_serial;
    if (op_pushes(o) && merge_push(o, k))
        return true;
    list_append(&k->ops, &o->in_key);
    k->users++;
    k->declarations += o->kind == GKV_INIT || o->kind == GKV_DELETE;
    w->draining |= o->kind == GKV_DRAIN;
    o->resolved = !needs_key(o);
    o->request->unresolved += !o->resolved;
    o->request->unread += o->kind == GKV_PULL;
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
        if (o->key && !o->merged && o->key->known && o->key->declarations == 0)
            op_resolve(o);
    return GKV_OK;
}

void worker_submit(worker *w, request *r, uint64_t now_us)
{
    w->now_us = r->submitted_us = now_us;
    r->worker = w;
    r->serial = ++w->next_serial;
    list_append(&w->requests, &r->link);
    /* Each count has one more than its operations, which this function holds. */
    r->loan = (buffer){.refs = r->count + 1, .returned = loan_returned};
    r->unfinished = r->count + 1;
    r->unresolved = 1;
    EACH_OP (o, r)
        o->lending = true;

    bool nested = w->settling;
    w->settling = true;
    fault why;
    if (admit(w, r, &why) == GKV_OK)
        count_resolved(r);
    else
        fail_unstarted(r, &why);
    w->settling = nested;
    r->unfinished--;
    buffer_unref(&r->loan);
    worker_settle(w);
}
