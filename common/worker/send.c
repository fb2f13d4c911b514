#include "worker/send.h"

#include "worker/legs.h"
#include "worker/stall.h"
#include "worker/tensor.h"

bool op_place_on(op *o, size_t count)
{
    worker *w = worker_of(o);
    op_drop_pieces(o);
    o->step.pieces = pool_alloc(w->tools.pool, count * sizeof *o->step.pieces);
    o->step.piece_count = o->step.pieces ? count : 0;
    o->step.reply_flags = 0;
    for (size_t i = 0; i < o->step.piece_count; i++)
        o->step.pieces[i] = (piece){{&piece_flow, .pace = 1}, o, w->spans[i]};
    if (!o->step.pieces)
        op_fail_no_memory(o);
    return o->step.pieces != NULL;
}

bool op_place_as(op *o, const key_spec *spec)
{
    worker *w = worker_of(o);
    return op_place_on(o, spec->dim ? place_table(&w->layout, o->id, w->spans)
                                    : place_key(&w->layout, o->id, spec->len, w->spans));
}

bool op_place(op *o)
{
    return op_place_as(o, &o->key->spec);
}

bool op_place_on_first(op *o, uint32_t shards)
{
    worker *w = worker_of(o);
    for (uint32_t i = 0; i < shards; i++)
        w->spans[i] = (span){.shard = i};
    return op_place_on(o, shards);
}

piece *op_find_piece(op *o, uint32_t shard)
{
    for (piece *p = o->step.pieces; p < o->step.pieces + o->step.piece_count; p++)
        if (p->span.shard == shard)
            return p;
    return NULL;
}

void op_ask(op *o, piece *p, frame f, writer *body)
{
    f.key = o->id;
    p->asked = f.type;
    p->awaited = true;
    o->step.awaited++;
    outbox_add(&worker_of(o)->links[p->span.shard]->out, &f, body);
}

static piece *piece_of(const flow *l)
{
    return CONTAINER_OF(l, piece, flow);
}

static flow_state next_of_piece(flow *l, frame *f, slice *payload)
{
    piece *p = piece_of(l);
    request *r = p->op->request;
    if (r->loan.returned) {
        r->last_sent_us = r->worker->now_us;
        r->first_sent_us = r->first_sent_us ? r->first_sent_us : r->last_sent_us;
    }
    if (p->op->cargo->next_frame(p, l->link, f, payload))
        return FLOW_OVER;
    return l->link->sibling ? FLOW_YIELDS : FLOW_GOING;
}

static void piece_sent(flow *l)
{
    op *o = piece_of(l)->op;
    if (--o->step.unsent == 0) {
        op_sent(o);
        op_progress(o);
    }
}

static bool runs_ahead(const flow *l)
{
    return piece_runs_ahead(piece_of(l));
}

static slice leg_destination(flow *l, const frame *f)
{
    return tensor_destination(piece_of(l)->op, piece_of(l), f);
}

static gkv_status leg_take(flow *l, const frame *f, slice payload, fault *err)
{
    piece *p = piece_of(l);
    op *o = p->op;
    if (!p->awaited || f->len_elems == 0)
        return fault_protocol(err, "a result of '%s' that was not asked for", o->args.key);
    TRY(tensor_take(o, p, f, payload, err));
    p->version = f->version;
    p->awaited = p->received < strand_len(&p->strand);
    o->step.awaited -= !p->awaited;
    link_nudge(l);
    op_progress(o);
    return GKV_OK;
}

const flow_ops piece_flow = {next_of_piece, piece_sent, runs_ahead, leg_destination, leg_take};

void op_send_values(op *o, const frame *header)
{
    o->step.header = *header;
    size_t count = o->step.piece_count;
    for (piece *p = o->step.pieces; p < o->step.pieces + count; p++)
        p->flow.link = worker_of(o)->links[p->span.shard];
    if (worker_of(o)->relay && header->type == FRAME_PUSH && !op_add_legs(o))
        return;
    for (piece *p = o->step.pieces; p < o->step.pieces + count; p++) {
        p->asked = header->type;
        p->awaited = true;
        o->step.awaited++;
        o->step.unsent++;
        /* A mere header must not wait behind this rank's relay, since other relays' values do. */
        link_send(&p->flow, p->bundles && op_reduces(o) ? INT64_MAX : header->priority);
    }
}

void op_progress(op *o)
{
    worker *w = worker_of(o);
    o->step.progress_us = w->now_us;
    list_remove(&o->step.in_flight);
    if (o->step.awaited > 0 && o->step.unsent == 0)
        list_append(&w->in_flight, &o->step.in_flight);
    else if (o->step.unsent == 0)
        o->step.then(o);
}

void op_wait(op *o, void (*then)(op *o))
{
    o->step.then = then;
    op_progress(o);
}

bool piece_next_header(piece *p, frame *f)
{
    *f = p->op->step.header;
    f->flags |= p->begun ? 0 : FLAG_FIRST;
    f->offset = p->span.first + p->sent;
    p->begun = true;
    if (p->bundles || p->flow.leg)
        detour_header(p, f);
    return !(f->flags & (FLAG_EMPTY | FLAG_CARRIED));
}

void call_start(op *o)
{
    worker *w = worker_of(o);
    o->state = OP_RUNNING;
    o->step.progress_us = w->now_us;
    if (!o->call.one_way) {
        w->next_call = w->next_call % (WHY_CALL - 1) + 1;
        o->call.frame.call = w->next_call;
    }
    outbox *out = &w->links[o->call.shard]->out;
    outbox_add(out, &o->call.frame, &o->call.body);
    if (o->call.one_way) {
        op_finish(o);
        return;
    }
    out->broken |= !map_put(&w->calls, o->call.frame.call, o);
    if (!o->call.patient)
        list_append(&w->in_flight, &o->step.in_flight);
}
