#include "worker/tensor.h"

#include <stdlib.h>
#include <string.h>

/* ---- Sending ---- */

/* Reduces several pushes of one key into one, at accumulator width. */
static gkv_status merge(op *o, fault *err)
{
    const scratch *tools = &worker_of(o)->tools;
    const key_spec *spec = &o->key->spec;
    o->step.header.dtype = (uint8_t)spec->dtype;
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
    o->step.header.dtype = (uint8_t)wide;
    return GKV_OK;
}

slice tensor_values(const op *o)
{
    return o->source;
}

static codec_params codec_of(const op *o)
{
    return o->step.header.type == FRAME_PUSH ? spec_push_codec(&o->key->spec) : (codec_params){0};
}

/* How many leads a piece may be ahead of the slowest. Left alone, the links to idle shards finish
 * early, and the rest then has one link to go through. */
#define MOST_DRIFT 2

bool piece_runs_ahead(const piece *p)
{
    const op *o = p->op;
    if (p->received == 0 || op_has_rows(o) || op_gathers(o) || o->kind == GKV_REDUCE_SCATTER)
        return false;
    codec_params codec = codec_of(o);
    uint64_t lead = link_lead_elems(&p->flow, o->step.header.dtype, &codec);
    if (p->flow.leg)
        return strand_runs_ahead(&p->strand, p->sent, p->received, lead);
    uint64_t in_step = (uint64_t)(o->step.slowest * (double)p->span.len);
    return p->sent >= min_u64(p->received + lead, in_step + MOST_DRIFT * lead);
}

static strand strand_of_piece(const piece *p)
{
    return p->flow.leg ? p->strand : strand_whole(p->span.len);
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

/* Moves what the codec still owes into the values, for the relay's codec to send. */
static bool hand_over_residual(op *o, frame *f, slice *values)
{
    scratch *tools = &worker_of(o)->tools;
    float *residual = o->key->residual + f->offset;
    slice sum;
    if (!slice_new(tools->pool, f->len_elems * sizeof *residual, &sum))
        return false;
    reduce_input both[] = {{residual, GKV_DTYPE_F32, 1}, {values->data, f->dtype, 1}};
    tools->kernels->reduce(REDUCE_SUM, GKV_DTYPE_F32, sum.data, both, 2, f->len_elems);
    memset(residual, 0, sum.len);
    slice_drop(values);
    *values = sum;
    f->dtype = GKV_DTYPE_F32;
    return true;
}

static bool encode(op *o, const worker_link *c, frame *f, slice *values)
{
    scratch *tools = &c->worker->tools;
    if (c->sibling)
        return !o->step.hands_over_residual || c->rank == c->worker->rank ||
               hand_over_residual(o, f, values);
    codec_params codec = codec_of(o);
    if (!payload_encode(tools, f, values, &codec,
                        codec_feeds_back(codec.id) ? o->key->residual + f->offset : NULL))
        return false;
    if (o->key->spec.zstd && !c->traits.plain)
        payload_compress(tools, f, values);
    return true;
}

bool tensor_next_frame(piece *p, const worker_link *c, frame *f, slice *payload)
{
    op *o = p->op;
    if (!piece_next_header(p, f))
        return true;

    codec_params codec = codec_of(o);
    strand s = strand_of_piece(p);
    f->len_elems =
        (uint32_t)min_u64(strand_run(&s, p->sent), link_frame_elems(&p->flow, f->dtype, &codec));
    if (!read_values(o, f, payload) || !encode(o, c, f, payload))
        op_fail_no_memory(o);
    p->sent += f->len_elems;
    return strand_at(&s, p->sent) == p->span.len;
}

/* ---- Receiving ---- */

uint8_t *key_base(const worker *w, key *k)
{
    if (!spec_pulls_deltas(&k->spec) || w->config.observer)
        return NULL;
    /* Without the memory for it, results just come in full. */
    if (!k->base)
        k->base = malloc(k->spec.len * dtype_size(k->spec.dtype) + 1);
    return k->base;
}

static bool keeps_base(const op *o)
{
    return o->key->base && o->values.wanted && !(o->args.flags & GKV_RANGE) && !o->args.array;
}

void op_expect_values(op *o, frame *asking)
{
    key *k = o->key;
    o->values.wanted = true;
    o->values.target = o->args.stream ? NULL : o->args.out.data;
    if (!key_base(worker_of(o), k) || !keeps_base(o))
        return;
    asking->flags |= k->has_base ? FLAG_BASE : 0;
    asking->version = k->base_version;
    k->has_base = false;
}

void op_took_values(op *o)
{
    o->values.version_low = UINT64_MAX;
    o->result.version = 0;
    for (const piece *p = o->step.pieces; p < o->step.pieces + o->step.piece_count; p++) {
        o->values.version_low = min_u64(o->values.version_low, p->version);
        o->result.version = max_u64(o->result.version, p->version);
    }
    if (keeps_base(o)) {
        o->key->base_version = o->values.version_low;
        o->key->has_base = o->values.version_low == o->result.version && !o->failed &&
                           !(o->step.reply_flags & (FLAG_NOT_YET | FLAG_TORN | FLAG_LOOKUP));
    }
}

span piece_wanted(const piece *p)
{
    const op *o = p->op;
    if (o->kind != GKV_REDUCE_SCATTER)
        return o->values.wanted && !p->bundles ? p->span : (span){0};
    uint64_t from = max_u64(p->span.first, o->args.first);
    uint64_t to = min_u64(p->span.first + p->span.len, o->args.first + o->args.out.len);
    return (span){p->span.shard, from, to - min_u64(from, to)};
}

static bool comes_next(const piece *p, const frame *f)
{
    if (p->flow.leg)
        return p->awaited && f->offset == p->span.first + strand_at(&p->strand, p->received) &&
               f->len_elems <= strand_run(&p->strand, p->received);
    span wanted = piece_wanted(p);
    return f->offset == wanted.first + p->received && f->len_elems <= wanted.len - p->received;
}

static bool fits(const op *o, const piece *p, const frame *f)
{
    return o->values.wanted && comes_next(p, f) &&
           (f->codec != CODEC_NONE ? dtypes[o->key->spec.dtype].accumulator : op_dtype(o)) ==
               f->dtype &&
           (!(f->flags & FLAG_DELTA) || (f->codec != CODEC_NONE && keeps_base(o)));
}

static uint8_t *target_of(const op *o, const frame *f)
{
    size_t size = dtype_size(op_dtype(o));
    return o->values.target ? (uint8_t *)o->values.target + (f->offset - op_first_wanted(o)) * size
                            : NULL;
}

slice tensor_destination(op *o, piece *p, const frame *f)
{
    if (!fits(o, p, f) || !o->values.target || f->codec != CODEC_NONE || f->flags & FLAG_ZSTD)
        return (slice){0};
    return (slice){buffer_ref(&o->request->loan), target_of(o, f), f->len_bytes};
}

static void deliver(op *o, const frame *f, uint8_t *values)
{
    size_t size = dtype_size(op_dtype(o)), len_bytes = f->len_elems * size;
    uint8_t *target = target_of(o, f);
    if (target && target != values)
        memcpy(target, values, len_bytes);
    if (target || o->failed ||
        o->args.stream(o->args.stream_arg, (f->offset - op_first_wanted(o)) * size, values,
                       len_bytes))
        return;
    fault why;
    fault_format(&why, GKV_E_SYSTEM, "key '%s': its stream failed", o->args.key);
    op_note_failure(o, &why);
}

static gkv_status take_values(op *o, const frame *f, slice payload, fault *err)
{
    scratch *tools = &worker_of(o)->tools;
    gkv_dtype dtype = op_dtype(o);
    size_t size = dtype_size(dtype);
    bool final = !(f->flags & FLAG_DELTA) && f->dtype == dtype;
    slice decoded, narrowed = {0};
    TRY(payload_decode(tools, f, payload, final ? target_of(o, f) : NULL, &decoded, err));

    uint8_t *values = decoded.data;
    uint8_t *base = keeps_base(o) ? o->key->base + f->offset * size : NULL;
    if (f->flags & FLAG_DELTA) {
        apply_change(tools->kernels, dtype, base, (float *)decoded.data, f->len_elems);
        values = base;
    } else if (!final) {
        values = target_of(o, f);
        if (!values && slice_new(tools->pool, f->len_elems * size, &narrowed))
            values = narrowed.data;
        if (values)
            tools->kernels->convert(dtype, values, f->dtype, decoded.data, f->len_elems);
    }
    if (values && base && base != values)
        memcpy(base, values, f->len_elems * size);
    if (values)
        deliver(o, f, values);
    slice_drop(&decoded);
    slice_drop(&narrowed);
    return values ? GKV_OK : fault_no_memory(err);
}

gkv_status tensor_take(op *o, piece *p, const frame *f, slice payload, fault *err)
{
    if (!fits(o, p, f))
        return fault_protocol(err, "values that do not fit '%s'", o->args.key);
    p->received += f->len_elems;
    return take_values(o, f, payload, err);
}

const cargo tensor_cargo = {
    FRAME_PUSH, merge, tensor_values, op_place, tensor_next_frame, tensor_destination, tensor_take};
