#include "worker/link.h"

#include "worker/results.h"
#include "worker/schedule.h"
#include "worker/tensor.h"

/* While an event is in hand, a failure only takes note: operations are finished once it is over. */
static worker *begin_event(worker_link *c, uint64_t now_us)
{
    c->worker->now_us = now_us;
    c->worker->settling = true;
    return c->worker;
}

static void end_event(worker *w)
{
    w->settling = false;
    worker_settle(w);
}

static slice destination(void *self, const frame *f)
{
    return answer_destination(self, f);
}

static gkv_status receive(void *self, const frame *f, slice *payload, uint64_t now_us, fault *err)
{
    worker *w = begin_event(self, now_us);
    gkv_status status = worker_failure(w) ? GKV_OK : answer_take(self, f, *payload, err);
    end_event(w);
    return status;
}

static void send_piece(worker_link *c, piece *p, frame *f, slice *payload)
{
    worker *w = c->worker;
    op *o = p->op;
    c->begun += !p->begun && !p->opened;
    bool last = o->cargo->next_frame(p, c, f, payload);
    if (worker_failure(w)) {
        slice_drop(payload);
        f->type = 0;
        return;
    }
    f->len_bytes = (uint32_t)payload->len;
    if (!c->local &&
        pacer_sent(&w->pacer, &c->window, FRAME_HEADER_BYTES + payload->len, w->now_us))
        f->flags |= FLAG_RECEIPT;
    if (o->request->loan.returned) {
        o->request->last_sent_us = w->now_us;
        if (!o->request->first_sent_us)
            o->request->first_sent_us = w->now_us;
    }
    if (!last)
        return;
    heap_pop(&c->sending);
    c->begun--;
    if (--o->step.unsent == 0) {
        op_sent(o);
        op_progress(o);
    }
}

/* A piece that runs ahead of other ranks' or other shards' only takes the link from them.
 * Waiting for them is safe once results show that all have begun, unless this piece has overtaken
 * another: ranks may differ in their priorities, and then they could be waiting for that one. */
static bool may_send(const worker_link *c, const piece *p)
{
    bool keeps_step = !c->local && c->begun == 1 && window_is_near(&c->window);
    return pacer_allows(&c->worker->pacer, &c->window) && !(keeps_step && piece_runs_ahead(p));
}

static gkv_status next(void *self, frame *f, slice *payload, uint64_t now_us, fault *err)
{
    worker_link *c = self;
    if (c->out.broken)
        return fault_no_memory(err);
    piece *p = heap_top(&c->sending);
    if (outbox_next(&c->out, f, payload) || !p || !may_send(c, p))
        return GKV_OK;
    worker *w = begin_event(c, now_us);
    send_piece(c, p, f, payload);
    end_event(w);
    return GKV_OK;
}

static void closed(void *self, const fault *why, uint64_t now_us)
{
    worker_link *c = self;
    worker *w = c->worker;
    if (worker_failure(w))
        return;
    fault loss;
    gkv_status status = why->status == GKV_E_PROTOCOL ? GKV_E_PROTOCOL : GKV_E_LOST;
    if (w->size > 1)
        fault_format(&loss, status, "lost %s, as rank %u saw it: %s", c->label, w->rank,
                     why->message);
    else
        fault_format(&loss, status, "lost %s: %s", c->label, why->message);
    w->now_us = now_us;
    worker_fail(w, &loss, 0);
}

const endpoint_ops link_ops = {destination, receive, next, closed};
