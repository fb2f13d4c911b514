#include "worker/send.h"

#include "worker/stall.h"

bool op_place_on(op *o, size_t count)
{
    worker *w = worker_of(o);
    op_drop_pieces(o);
    o->step.pieces = pool_alloc(w->tools.pool, count * sizeof *o->step.pieces);
    o->step.piece_count = o->step.pieces ? count : 0;
    o->step.reply_flags = 0;
    for (size_t i = 0; i < o->step.piece_count; i++)
        o->step.pieces[i] = (piece){.op = o, .span = w->spans[i]};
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

bool op_place_everywhere(op *o)
{
    worker *w = worker_of(o);
    for (uint32_t i = 0; i < layout_shards(&w->layout); i++)
        w->spans[i] = (span){.shard = i};
    return op_place_on(o, layout_shards(&w->layout));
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

void op_send_values(op *o, const frame *header)
{
    o->step.header = *header;
    for (piece *p = o->step.pieces; p < o->step.pieces + o->step.piece_count; p++) {
        worker_link *c = worker_of(o)->links[p->span.shard];
        p->asked = o->step.header.type;
        p->awaited = true;
        o->step.awaited++;
        o->step.unsent++;
        c->out.broken |= !heap_push(&c->sending, o->step.header.priority, p);
        c->out.wake(c->out.wake_arg);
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
    return !(f->flags & FLAG_EMPTY);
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
    if (o->call.frame.type != FRAME_JOIN) /* which the roster has its own patience for */
        list_append(&w->in_flight, &o->step.in_flight);
}
