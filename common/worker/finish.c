#include "worker/finish.h"

#include "worker/link.h"
#include "worker/relay.h"
#include "worker/rows.h"

static void release_if_over(request *r)
{
    if (r->unfinished == 0 && !r->loan.returned) {
        list_remove(&r->link);
        r->released(r);
    }
}

static void request_complete(buffer *loan)
{
    request *r = CONTAINER_OF(loan, request, loan);
    loan->returned = NULL;
    r->reported(r);
    release_if_over(r);
}

void request_lend(request *r)
{
    r->loan = (buffer){.refs = r->count + 1, .returned = request_complete};
    r->unfinished = r->count;
    EACH_OP (o, r)
        o->holds = HOLDS_LOAN;
}

void request_hold(request *r)
{
    r->unfinished++;
}

void request_let_go(request *r)
{
    r->unfinished--;
    release_if_over(r);
}

void op_stop_lending(op *o)
{
    if (o->holds & HOLDS_LOAN) {
        o->holds &= ~HOLDS_LOAN;
        buffer_unref(&o->request->loan);
    }
}

static void unfence(op *o)
{
    worker *w = worker_of(o);
    if (o->holds & HOLDS_FENCE && --w->fence->step.unsent == 0)
        key_nudge(w, w->fence->key);
    o->holds &= ~HOLDS_FENCE;
}

static void drop_source(op *o)
{
    worker_of(o)->copied_bytes -= o->holds & HOLDS_COPY ? o->source.len : 0;
    o->holds &= ~HOLDS_COPY;
    slice_drop(&o->source);
}

bool op_awaits_round(const op *o)
{
    return (op_pushes(o) && o->key->spec.consistency == CONSISTENCY_SYNC) || op_is_collective(o);
}

void op_sent(op *o)
{
    if (op_awaits_round(o))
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

void op_drop_pieces(op *o)
{
    const worker *w = worker_of(o);
    for (size_t i = 0; o->step.pieces && i < o->step.piece_count; i++) {
        const piece *p = &o->step.pieces[i];
        if (p->flow.leg)
            relay_forget_leg(&p->flow);
        else if (p->pin && !worker_failure(w))
            outbox_add(&w->links[p->span.shard]->out, &(frame){FRAME_UNPIN, .pin = p->pin}, NULL);
    }
    pool_release(o->step.pieces);
    o->step.pieces = NULL;
    o->step.piece_count = 0;
}

void op_finish(op *o)
{
    request *r = o->request;
    worker *w = r->worker;
    if (o->state == OP_FINISHED)
        return;
    o->state = OP_FINISHED;
    for (op *merged = o->next_merged; merged; merged = merged->next_merged) {
        merged->state = OP_FINISHED;
        r->unfinished--;
        op_stop_lending(merged);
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
    list_remove(&o->step.in_flight);
    op_drop_pieces(o);
    rows_drop_plan(o);
    drop_source(o);
    op_stop_lending(o);
    r->unfinished--;
    release_if_over(r);
}

void request_fail_unstarted(request *r, const fault *why)
{
    request_hold(r);
    EACH_OP (o, r)
        if (o->state == OP_QUEUED)
            op_fail(o, why);
    request_let_go(r);
}

void requests_fail(worker *w)
{
    if (w->fence) {
        LIST_EACH (request, r, &w->requests, link)
            EACH_OP (o, r)
                o->holds &= ~HOLDS_FENCE;
        w->fence = NULL;
    }
    /* A ring's operation lasts until its step, a later request, has given the tensor back. So
     * failing one request can release earlier ones, but never the next. */
    LIST_EACH (request, r, &w->requests, link) {
        EACH_OP (o, r)
            if (op_is_pending(o) && o->state != OP_DELEGATED)
                o->state = OP_QUEUED;
        request_fail_unstarted(r, &w->failure);
    }
}
