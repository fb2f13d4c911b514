#include "worker/collective.h"

#include "base/hash.h"
#include "wire/generation.h"
#include "worker/push.h"
#include "worker/relay.h"
#include "worker/ring.h"
#include "worker/tensor.h"

#include <inttypes.h>
#include <string.h>

static gkv_status check_root(const worker *w, const op *o, fault *err)
{
    if (o->args.root < 0 || (uint32_t)o->args.root >= w->size)
        return fault_set(err, GKV_E_INVALID, "root %d is not one of the %u ranks", o->args.root,
                         w->size);
    bool is_root = (uint32_t)o->args.root == w->rank;
    if (!(is_root ? o->args.in.dtype : o->args.out.dtype))
        return fault_set(err, GKV_E_INVALID, "rank %u needs an %s", w->rank,
                         is_root ? "input" : "output");
    return GKV_OK;
}

static gkv_status check_peer(const worker *w, const op *o, fault *err)
{
    if (o->args.root < 0 || (uint32_t)o->args.root >= w->size)
        return fault_set(err, GKV_E_INVALID, "rank %d is not one of the %u", o->args.root, w->size);
    if (((uint32_t)o->args.root == w->rank) != (o->args.in.dtype && o->args.out.dtype))
        return fault_set(err, GKV_E_INVALID,
                         "a send has an output if, and only if, it is to the same rank, which then "
                         "does not receive");
    return GKV_OK;
}

static gkv_status check_blocks(const worker *w, const op *o, fault *err)
{
    bool scatters = o->kind == GKV_REDUCE_SCATTER;
    const gkv_tensor *all = scatters ? &o->args.in : &o->args.out,
                     *own = scatters ? &o->args.out : &o->args.in;
    if (all->dtype != own->dtype || all->len != own->len * w->size)
        return fault_set(err, GKV_E_MISMATCH,
                         "the %s is %s[%" PRIu64 "], so with %u ranks the %s must be %s[%" PRIu64
                         "], and not %s[%" PRIu64 "]",
                         scatters ? "output" : "input", dtypes[own->dtype].name, own->len, w->size,
                         scatters ? "input" : "output", dtypes[own->dtype].name, own->len * w->size,
                         dtypes[all->dtype].name, all->len);
    uintptr_t from = (uintptr_t)all->data, at = (uintptr_t)own->data,
              bytes = own->len * dtype_size(own->dtype);
    if (at + bytes > from && at < from + bytes * w->size && at != from + bytes * w->rank)
        return fault_set(err, GKV_E_INVALID,
                         "the input and the output overlap, and not in this rank's block");
    return GKV_OK;
}

gkv_status collective_check(const worker *w, const op *o, fault *err)
{
    if (o->kind == GKV_BROADCAST)
        return check_root(w, o, err);
    if (op_is_transfer(o))
        return check_peer(w, o, err);
    return op_has_blocks(o) ? check_blocks(w, o, err) : GKV_OK;
}

uint64_t collective_digest(const op *o)
{
    const key_spec *spec = &o->key->spec;
    double terms[] = {o->kind, o->kind == GKV_BROADCAST ? o->args.root : 0, spec->pull_codec,
                      spec->pull_threshold, spec->pull_ratio};
    return hash_bytes(terms, sizeof terms, 0);
}

void collective_put_opening(writer *w, const piece *p)
{
    static const uint8_t kinds[] = {
        [GKV_ALLREDUCE] = COLLECTIVE_ALLREDUCE, [GKV_BROADCAST] = COLLECTIVE_BROADCAST,
        [GKV_BARRIER] = COLLECTIVE_BARRIER,     [GKV_REDUCE_SCATTER] = COLLECTIVE_REDUCE_SCATTER,
        [GKV_ALLGATHER] = COLLECTIVE_GATHER,    [GKV_SEND] = COLLECTIVE_TRANSFER,
        [GKV_RECEIVE] = COLLECTIVE_TRANSFER,    [OP_GATHER] = COLLECTIVE_GATHER,
    };
    const op *o = p->op;
    uint32_t root = o->kind == GKV_BROADCAST ? (uint32_t)o->args.root
                    : op_is_transfer(o)      ? o->pair[0]
                                             : 0;
    collective c = {o->args.key,    p->span.first, p->span.len,
                    kinds[o->kind], root,          {o->pair[0], o->pair[1]}};
    put_collective(w, &c, &o->key->spec);
}

static void open_collective(piece *p, frame *f, slice *payload)
{
    op *o = p->op;
    uint8_t room[MOST_OPENING_BYTES];
    writer body = WRITER_ON(room);
    collective_put_opening(&body, p);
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

/* Each block is on the shard of the rank that has it or wants it. */
static bool place_blocks(op *o)
{
    worker *w = worker_of(o);
    uint64_t block = o->key->spec.len / w->size;
    for (uint32_t rank = 0; rank < w->size; rank++)
        w->spans[rank] = (span){w->spread.first_rank + rank, rank * block, block};
    return op_place_on(o, w->size);
}

static void set_paces(op *o)
{
    const piece *end = o->step.pieces + o->step.piece_count;
    uint64_t longest = 1;
    for (const piece *p = o->step.pieces; p < end; p++)
        longest = max_u64(longest, p->span.len);
    for (piece *p = o->step.pieces; p < end; p++)
        p->flow.pace = (float)max_u64(p->span.len, 1) / (float)longest;
}

static bool place(op *o)
{
    worker *w = worker_of(o);
    const spread *s = &w->spread;
    const key_spec *spec = &o->key->spec;
    /* A barrier goes to every slot, so that it comes after whatever was sent to any. */
    if (o->kind == GKV_BARRIER)
        return op_place_on_first(o, layout_shards(&w->layout));
    if (op_is_transfer(o) && s->ranks_have_shards) {
        w->spans[0] = (span){s->first_rank + o->pair[1], 0, spec->len};
        return op_place_on(o, 1);
    }
    if (op_has_blocks(o) && s->ranks_have_shards && spec->len / w->size >= CODEC_CHUNK_ELEMS)
        return place_blocks(o);
    /* A checkpoint finds a result's residual where a key would be. */
    if (s->portion_count == 0 || (s->checkpoints && codec_feeds_back(spec->pull_codec)))
        return op_place(o);
    if (!op_place_on(o, place_portions(s->portions, s->portion_count, o->id, spec->len, w->spans)))
        return false;
    set_paces(o);
    return true;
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

/* A piece sends what its part has of this rank's values. */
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
    size_t size = dtype_size(f->dtype);
    *payload = (slice){buffer_ref(o->source.owner), o->source.data + (first - o->args.first) * size,
                       f->len_elems * size};
    p->sent += f->len_elems;
    return f->flags & FLAG_LAST;
}

void gather_start(op *o)
{
    static const cargo gather_cargo = {
        FRAME_PUSH, NULL, tensor_values, place, gather_next_frame, tensor_destination, tensor_take};
    o->cargo = &gather_cargo;
    collective_start(o);
}

void transfer_address(op *o)
{
    bool receives = o->kind == GKV_RECEIVE;
    o->pair[receives] = worker_of(o)->rank;
    o->pair[!receives] = (uint32_t)o->args.root;
    o->id = hash_u64((uint64_t)o->pair[0] << 32 | o->pair[1], ~o->id);
}

void send_or_receive_start(op *o)
{
    if (o->pair[0] != o->pair[1]) {
        collective_start(o);
        return;
    }
    if (o->source.len > 0 && o->args.out.data != o->args.in.data)
        memcpy(o->args.out.data, o->args.in.data, o->source.len);
    op_finish(o);
}

void allgather_start(op *o)
{
    o->args.first = worker_of(o)->rank * o->args.in.len;
    gather_start(o);
}

void reduce_scatter_start(op *o)
{
    o->args.flags |= GKV_RANGE;
    o->args.first = worker_of(o)->rank * o->args.out.len;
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
    if (!op_place_on_first(o, worker_of(o)->shard_count))
        return;
    relay_drain(worker_of(o));
    for (size_t i = 0; i < o->step.piece_count; i++)
        op_ask(o, &o->step.pieces[i], (frame){FRAME_DRAIN}, NULL);
    op_wait(o, after_drain);
}
