/* Contributing to rounds, and cutting values into frames. */
#include "worker/state.h"

#include <math.h>
#include <stdlib.h>

static bool brings_values(const op *o)
{
    return o->source.owner && o->args.weight > 0;
}

/* Reduces several pushes of one key into one, at accumulator width. */
gkv_status push_merge(op *o, fault *err)
{
    const scratch *tools = &worker_of(o)->tools;
    const key_spec *spec = &o->key->spec;
    o->header.dtype = (uint8_t)spec->dtype;
    if (spec->dim)
        return rows_merge(o, err);
    if (!o->next_merged)
        return GKV_OK;
    gkv_dtype wide = dtypes[spec->dtype].accumulator;
    slice sum = {0};
    for (const op *each = o; each; each = each->next_merged) {
        o->args.flags |= each->args.flags & GKV_SKIP;
        if (!o->args.out.dtype)
            o->args.out = each->args.out;
        if (!each->args.in.dtype)
            continue;
        reduce_input in[] = {{sum.data, wide, 1}, {each->args.in.data, spec->dtype, 1}};
        bool first = !sum.owner;
        if (first && !slice_new(tools->pool, spec->len * dtype_size(wide), &sum))
            return fault_no_memory(err);
        tools->kernels->reduce(spec->reduce, wide, sum.data, in + first, 2 - first, spec->len);
    }
    slice_drop(&o->source);
    o->source = sum;
    o->header.dtype = (uint8_t)wide;
    return GKV_OK;
}

bool push_is_sound(const op *o)
{
    const key_spec *spec = &o->key->spec;
    if (spec->optimizer == OPTIMIZER_NONE || !brings_values(o) || !dtypes[spec->dtype].is_float)
        return true;
    double limit = dtypes[o->header.dtype].max_finite;
    if (spec->codec != CODEC_NONE)
        limit = fmin(limit, codec_limit(spec->codec));
    slice values = o->plan ? rows_values(o) : o->source;
    uint64_t len = o->plan ? values.len / sizeof(float) : spec->len;
    return worker_of(o)->tools.kernels->within(o->header.dtype, values.data, limit, len);
}

static void share_result(op *leader, op *merged)
{
    const gkv_tensor *out = &merged->args.out;
    if (out->len > 0 && out->data != leader->args.out.data)
        memcpy(out->data, leader->args.out.data, out->len * dtype_size(out->dtype));
    merged->result = leader->result;
    size_t bytes = leader->result.skipped_count * sizeof(int);
    int *ranks = bytes ? malloc(bytes) : NULL;
    merged->result.skipped = ranks ? memcpy(ranks, leader->result.skipped, bytes) : NULL;
    merged->result.skipped_count = ranks ? leader->result.skipped_count : 0;
}

static void after_round(op *o)
{
    if (o->failed) {
        fault why;
        fault_format(&why, GKV_E_PROTOCOL, "a server refused a %s of '%s'", op_verb(o),
                     o->args.key);
        worker_fail(worker_of(o), &why, 0);
        return;
    }
    if (o->reply_flags & FLAG_ORPHAN) {
        fault why;
        fault_format(&why, GKV_E_LOST, "the run goes on without its root, rank %d", o->args.root);
        op_explain(o, &why);
        op_fail(o, &why);
        return;
    }
    if (o->reply_flags & FLAG_OVERFLOW)
        log_warn(worker_of(o)->config.log,
                 "key '%s': the update overflowed, and some elements kept their old values",
                 o->args.key);
    if (o->lending) {
        op_took_values(o);
        o->result.overflowed = o->reply_flags & FLAG_OVERFLOW;
        for (op *merged = o->next_merged; merged; merged = merged->next_merged)
            share_result(o, merged);
    }
    op_finish(o);
}

static bool provide_residual(key *k)
{
    if (k->spec.dim || !codec_feeds_back(k->spec.codec) ||
        (k->residual && k->residual_len == k->spec.len))
        return true;
    free(k->residual);
    k->residual = calloc(k->spec.len + 1, sizeof *k->residual);
    k->residual_len = k->spec.len;
    return k->residual != NULL;
}

static void contribute(op *o, frame header, bool skips)
{
    key *k = o->key;
    if (!provide_residual(k)) {
        op_fail_no_memory(o);
        return;
    }
    if (o->plan ? !rows_place(o) : !op_place(o, k->spec.len))
        return;
    header.type = o->plan ? FRAME_PUSH_ROWS : FRAME_PUSH;
    header.epoch = worker_of(o)->epoch;
    header.key = o->id;
    header.weight = o->args.weight;
    header.priority = (int32_t)((uint32_t)k->spec.priority + (uint32_t)o->args.priority);
    header.flags = (skips ? FLAG_SKIP : 0) | (skips || !brings_values(o) ? FLAG_EMPTY : 0);
    if (o->args.out.dtype) {
        header.flags |= FLAG_WANT;
        op_expect_values(o, &header);
    }
    o->header = header;
    op_send_values(o);
    op_wait(o, after_round);
}

void push_start(op *o)
{
    key *k = o->key;
    frame header = {.dtype = o->header.dtype,
                    .batch = o->request->batch,
                    .round = key_counts(worker_of(o), k)->rounds++,
                    .birth = k->birth};
    contribute(o, header, o->request->skips || o->args.flags & GKV_SKIP);
}

void collective_start(op *o)
{
    static const key_spec nothing = {.dtype = GKV_DTYPE_U8};
    const worker *w = worker_of(o);
    gkv_op *a = &o->args;
    if (o->kind == GKV_ALLREDUCE && w->config.ring && w->size > 1 && o->pair[0] == RANK_ANY) {
        ring_start(o);
        return;
    }
    o->key->spec = o->spec ? *o->spec : nothing;
    if (o->kind == GKV_BROADCAST && (uint32_t)a->root != w->rank) {
        slice_drop(&o->source);
    } else if (o->kind == GKV_BROADCAST) {
        if (a->out.len > 0 && a->out.data != a->in.data)
            memcpy(a->out.data, a->in.data, o->source.len);
        a->out = GKV_NO_TENSOR;
    }
    contribute(o, (frame){.dtype = (uint8_t)o->key->spec.dtype}, false);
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
    if (!op_place(o, 0))
        return;
    for (size_t i = 0; i < o->piece_count; i++)
        op_ask(o, &o->pieces[i], (frame){FRAME_DRAIN}, NULL);
    op_wait(o, after_drain);
}

/* ---- Frames ---- */

static void open_collective(piece *p, frame *f, slice *payload)
{
    op *o = p->op;
    collective c = {
        o->args.key,
        p->span.first,
        p->span.len,
        o->kind == GKV_ALLREDUCE   ? COLLECTIVE_ALLREDUCE
        : o->kind == GKV_BROADCAST ? COLLECTIVE_BROADCAST
                                   : COLLECTIVE_BARRIER,
        o->kind == GKV_BROADCAST ? (uint32_t)o->args.root : 0,
        {o->pair[0], o->pair[1]},
    };
    uint8_t room[GKV_MAX_KEY_BYTES + 128];
    writer body = WRITER_ON(room);
    put_collective(&body, &c, &o->key->spec);
    *f = (frame){FRAME_OPEN, .flags = p == o->pieces ? FLAG_HOME : 0, .key = o->id};
    if (!slice_copy(worker_of(o)->tools.pool, body.data, body.len, payload))
        op_fail_no_memory(o);
    p->opened = true;
}

static codec_params codec_of(const op *o)
{
    return o->header.type == FRAME_PUSH ? spec_push_codec(&o->key->spec) : (codec_params){0};
}

/* How many elements take about so many bytes on the wire, in whole chunks. */
static uint64_t elems_in(const op *o, size_t bytes)
{
    codec_params codec = codec_of(o);
    size_t chunk_bytes = codec.id != CODEC_NONE ? codec_encoded_bytes(&codec, CODEC_CHUNK_ELEMS)
                                                : CODEC_CHUNK_ELEMS * dtype_size(o->header.dtype);
    return max_u64(1, (bytes + chunk_bytes / 2) / chunk_bytes) * CODEC_CHUNK_ELEMS;
}

/* How many leads a piece may be ahead of the slowest. Left alone, the links to idle shards finish
 * early, and the rest then has one link to go through. */
#define MOST_DRIFT 2

bool piece_runs_ahead(const piece *p)
{
    const op *o = p->op;
    if (p->received == 0 || o->plan)
        return false;
    uint64_t lead = elems_in(o, pacer_lead_bytes(&worker_of(o)->pacer));
    uint64_t in_step = (uint64_t)(o->slowest * (double)p->span.len);
    return p->sent >= min_u64(p->received + lead, in_step + MOST_DRIFT * lead);
}

static size_t frame_elems(const piece *p, const worker_link *c)
{
    uint64_t left = min_u64(p->span.len - p->sent, PAGE_ELEMS - p->sent % PAGE_ELEMS);
    return c->local ? left : min_u64(left, elems_in(p->op, pacer_frame_bytes(&c->worker->pacer)));
}

static bool read_values(op *o, const frame *f, slice *values)
{
    size_t size = dtype_size(f->dtype), len_bytes = f->len_elems * size;
    if (len_bytes == 0)
        return true;
    if (!o->args.stream) {
        *values =
            (slice){buffer_ref(o->source.owner), o->source.data + f->offset * size, len_bytes};
        return true;
    }
    if (!slice_new(worker_of(o)->tools.pool, len_bytes, values))
        return false;
    /* A set cannot be called off, but shards drop one whose connection ends. */
    if (!o->args.stream(o->args.stream_arg, f->offset * size, values->data, len_bytes)) {
        fault why;
        fault_format(&why, GKV_E_SYSTEM, "key '%s': its stream failed", o->args.key);
        worker_fail(worker_of(o), &why, 0);
    }
    return true;
}

bool piece_next_frame(piece *p, const worker_link *c, frame *f, slice *payload)
{
    op *o = p->op;
    const key *k = o->key;
    scratch *tools = &c->worker->tools;
    if (op_is_collective(o) && !p->opened) {
        open_collective(p, f, payload);
        return false;
    }
    *f = o->header;
    f->flags |= p->begun ? 0 : FLAG_FIRST;
    f->offset = p->span.first + p->sent;
    p->begun = true;
    if (f->flags & FLAG_EMPTY)
        return true;
    if (o->plan)
        return rows_next_frame(p, c, f, payload);

    codec_params codec = codec_of(o);
    f->len_elems = (uint32_t)frame_elems(p, c);
    float *residual = codec_feeds_back(codec.id) ? k->residual + f->offset : NULL;
    if (!read_values(o, f, payload) || !payload_encode(tools, f, payload, &codec, residual))
        op_fail_no_memory(o);
    if (k->spec.zstd && !c->local)
        payload_compress(tools, f, payload);
    p->sent += f->len_elems;
    return p->sent == p->span.len;
}
