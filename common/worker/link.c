#include "worker/link.h"

#include "worker/prefetch.h"
#include "worker/relay.h"
#include "worker/results.h"
#include "worker/schedule.h"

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

static void send_flow(worker_link *c, flow *l, frame *f, slice *payload)
{
    worker *w = c->worker;
    c->begun += !l->begun;
    l->begun = true;
    flow_state state = l->ops->next(l, f, payload);
    if (worker_failure(w)) {
        slice_drop(payload);
        f->type = 0;
        return;
    }
    f->len_bytes = (uint32_t)payload->len;
    if (!c->traits.unpaced &&
        pacer_sent(c->pacer, &c->window, l->pace, FRAME_HEADER_BYTES + payload->len, w->now_us))
        f->flags |= FLAG_RECEIPT;
    int64_t priority = c->sending.entries[0].priority;
    if (state != FLOW_GOING)
        heap_pop(&c->sending);
    if (state == FLOW_YIELDS)
        heap_push(&c->sending, priority, l); /* which has just had room */
    if (state == FLOW_OVER) {
        c->begun--;
        l->begun = false;
        l->ops->sent(l);
        if (c->sending.count % PREFETCH_GROUP == 0 && !worker_failure(w))
            flows_prefetch(c);
    }
}

/* A flow that runs ahead of other ranks' or other shards' only takes the link from them.
 * Waiting for them is safe once results show that all have begun, unless this flow has overtaken
 * another: ranks may differ in their priorities, and then they could be waiting for that one. */
static bool may_send(const worker_link *c, const flow *l)
{
    bool keeps_step = c->begun == 1 && window_is_near(&c->window);
    return c->traits.unpaced ||
           (pacer_allows(c->pacer, &c->window, l->pace) && !(keeps_step && l->ops->runs_ahead(l)));
}

static gkv_status next(void *self, frame *f, slice *payload, uint64_t now_us, fault *err)
{
    worker_link *c = self;
    if (c->out.broken)
        return fault_no_memory(err);
    flow *l = heap_top(&c->sending);
    if (outbox_next(&c->out, f, payload) || !l || !may_send(c, l))
        return GKV_OK;
    worker *w = begin_event(c, now_us);
    send_flow(c, l, f, payload);
    end_event(w);
    return GKV_OK;
}

static void wake_nobody(void *arg)
{
    (void)arg;
}

void link_end(worker_link *c)
{
    const worker_config *config = &c->worker->config;
    if (c->ended)
        return;
    c->parted = c->ended = true;
    c->out.wake = wake_nobody;
    config->parted(config->arg, c->index);
}

static void closed(void *self, const fault *why, uint64_t now_us)
{
    worker_link *c = self;
    worker *w = c->worker;
    if (c->parted)
        link_end(c);
    if (worker_failure(w) || c->parted)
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

static void foresee(void *self, const uint64_t *keys, size_t count)
{
    const worker_link *c = self;
    answers_prefetch(c->worker, keys, count);
}

const endpoint_ops link_ops = {destination, receive, next, closed, foresee};

gkv_status worker_take_for_relay(worker *w, uint32_t rank, const frame *f, slice payload,
                                 uint64_t now_us, fault *err)
{
    worker_link *c = relay_link(w, rank);
    if (worker_failure(w))
        return GKV_OK;
    return c ? receive(c, f, &payload, now_us, err)
             : fault_protocol(err, "a frame for a relay that has no use for it");
}

void link_send(flow *l, int64_t priority)
{
    outbox *out = &l->link->out;
    out->broken |= !heap_push(&l->link->sending, priority, l);
    out->wake(out->wake_arg);
}

void link_nudge(const flow *l)
{
    if (heap_top(&l->link->sending) == l)
        l->link->out.wake(l->link->out.wake_arg);
}

static uint64_t elems_in(size_t bytes, gkv_dtype dtype, const codec_params *codec)
{
    size_t chunk_bytes = codec->id != CODEC_NONE ? codec_encoded_bytes(codec, CODEC_CHUNK_ELEMS)
                                                 : CODEC_CHUNK_ELEMS * dtype_size(dtype);
    return max_u64(1, (bytes + chunk_bytes / 2) / chunk_bytes) * CODEC_CHUNK_ELEMS;
}

uint64_t link_frame_elems(const flow *l, gkv_dtype dtype, const codec_params *codec)
{
    return l->link->traits.unpaced
               ? PAGE_ELEMS
               : elems_in(pacer_frame_bytes(l->link->pacer, l->pace), dtype, codec);
}

uint64_t link_lead_elems(const flow *l, gkv_dtype dtype, const codec_params *codec)
{
    return elems_in(pacer_lead_bytes(l->link->pacer, l->pace), dtype, codec);
}
