#include "worker/collective.h"

#include "wire/generation.h"
#include "worker/push.h"
#include "worker/ring.h"
#include "worker/tensor.h"

#include <string.h>

static void open_collective(piece *p, frame *f, slice *payload)
{
    op *o = p->op;
    collective c = {
        o->args.key,
        p->span.first,
        p->span.len,
        o->kind == GKV_ALLREDUCE   ? COLLECTIVE_ALLREDUCE
        : o->kind == GKV_BROADCAST ? COLLECTIVE_BROADCAST
        : o->kind == OP_GATHER     ? COLLECTIVE_GATHER
                                   : COLLECTIVE_BARRIER,
        o->kind == GKV_BROADCAST ? (uint32_t)o->args.root : 0,
        {o->pair[0], o->pair[1]},
    };
    uint8_t room[GKV_MAX_KEY_BYTES + 128];
    writer body = WRITER_ON(room);
    put_collective(&body, &c, &o->key->spec);
    *f = (frame){FRAME_OPEN, .flags = p == o->step.pieces ? FLAG_HOME : 0, .key = o->id};
    if (!slice_copy(worker_of(o)->tools.pool, body.data, body.len, payload))
        op_fail_no_memory(o);
    p->opened = true;
}

bool collective_next_frame(piece *p, const worker_link *c, frame *f, slice *payload)
{
    if (p->opened)
        return tensor_next_frame(p, c, f, payload);
    open_collective(p, f, payload);
    return false;
}

/* A barrier goes to every shard, so that it comes after whatever was sent to any. */
static bool place(op *o)
{
    return o->kind == GKV_BARRIER ? op_place_everywhere(o) : op_place(o);
}

const cargo collective_cargo = {
    FRAME_PUSH, NULL, tensor_values, place, collective_next_frame, tensor_destination, tensor_take};

void collective_start(op *o)
{
    static const key_spec nothing = {.dtype = GKV_DTYPE_U8};
    o->key->spec = o->spec ? *o->spec : nothing;
    contribute(o, (frame){.dtype = (uint8_t)o->key->spec.dtype}, false);
}

void allreduce_start(op *o)
{
    const worker *w = worker_of(o);
    if (w->config.ring && w->size > 1 && o->cargo == &collective_cargo &&
        !is_state_key(o->args.key))
        ring_start(o);
    else
        collective_start(o);
}

void broadcast_start(op *o)
{
    gkv_op *a = &o->args;
    if ((uint32_t)a->root != worker_of(o)->rank) {
        slice_drop(&o->source);
    } else {
        if (a->out.len > 0 && a->out.data != a->in.data)
            memcpy(a->out.data, a->in.data, o->source.len);
        a->out = GKV_NO_TENSOR;
    }
    collective_start(o);
}

/* A piece sends what its part has of this rank's bytes. */
static bool gather_next_frame(piece *p, const worker_link *c, frame *f, slice *payload)
{
    const op *o = p->op;
    if (!p->opened)
        return collective_next_frame(p, c, f, payload);
    uint64_t first = max_u64(o->args.first, p->span.first) + p->sent;
    uint64_t end = min_u64(o->args.first + o->args.in.len, p->span.first + p->span.len);
    if (!piece_next_header(p, f) || first >= end) {
        f->flags |= FLAG_EMPTY;
        return true;
    }
    f->offset = first;
    f->len_elems =
        (uint32_t)min_u64(end - first, PAGE_ELEMS - (first - p->span.first) % PAGE_ELEMS);
    f->flags |= first + f->len_elems == end ? FLAG_LAST : 0;
    *payload = (slice){buffer_ref(o->source.owner), o->source.data + (first - o->args.first),
                       f->len_elems};
    p->sent += f->len_elems;
    return f->flags & FLAG_LAST;
}

void gather_start(op *o)
{
    static const cargo gather_cargo = {
        FRAME_PUSH,         NULL,       tensor_values, op_place, gather_next_frame,
        tensor_destination, tensor_take};
    o->cargo = &gather_cargo;
    collective_start(o);
}

static void after_drain(op *o)
{
    worker *w = worker_of(o);
    w->epoch++;
    w->era++;
    w->drained_us = w->now_us;
    op_finish(o);
}

void drain_start(op *o)
{
    if (!op_place_everywhere(o))
        return;
    for (size_t i = 0; i < o->step.piece_count; i++)
        op_ask(o, &o->step.pieces[i], (frame){FRAME_DRAIN}, NULL);
    op_wait(o, after_drain);
}
