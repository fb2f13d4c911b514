/* Asking for values, and putting results where they belong. */
#include "base/text.h"
#include "worker/state.h"

#include <inttypes.h>
#include <stdlib.h>

/* A pull that waits for a newer version asks again this often, and so can be called off. */
#define NEWER_PATIENCE_US 500000
#define FIRST_PATIENCE_US 10000

uint8_t *key_base(const worker *w, key *k)
{
    if (!spec_pulls_deltas(&k->spec) || w->config.observer)
        return NULL;
    /* Without the memory for it, results just come in full. */
    if (!k->base)
        k->base = malloc(k->spec.len * dtype_size(k->spec.dtype) + 1);
    return k->base;
}

static uint64_t first_wanted(const op *o)
{
    return o->args.flags & GKV_RANGE ? o->args.first : 0;
}

static bool keeps_base(const op *o)
{
    return o->key->base && o->wants_values && !(o->args.flags & GKV_RANGE) && !o->args.array;
}

void op_expect_values(op *o, frame *asking)
{
    key *k = o->key;
    o->wants_values = true;
    o->target = o->args.stream ? NULL : o->args.out.data;
    if (!key_base(worker_of(o), k) || !keeps_base(o))
        return;
    asking->flags |= k->has_base ? FLAG_BASE : 0;
    asking->version = k->base_version;
    k->has_base = false;
}

void op_took_values(op *o)
{
    o->version_low = UINT64_MAX;
    o->result.version = 0;
    for (const piece *p = o->pieces; p < o->pieces + o->piece_count; p++) {
        o->version_low = min_u64(o->version_low, p->version);
        o->result.version = max_u64(o->result.version, p->version);
    }
    if (keeps_base(o)) {
        o->key->base_version = o->version_low;
        o->key->has_base = o->version_low == o->result.version && !o->failed &&
                           !(o->reply_flags & (FLAG_NOT_YET | FLAG_TORN | FLAG_LOOKUP));
    }
}

static bool fits(const op *o, const piece *p, const frame *f)
{
    return o->wants_values && f->offset == p->span.first + p->received &&
           f->len_elems <= p->span.len - p->received &&
           (f->codec != CODEC_NONE ? dtypes[o->key->spec.dtype].accumulator : op_dtype(o)) ==
               f->dtype &&
           (!(f->flags & FLAG_DELTA) || (f->codec != CODEC_NONE && keeps_base(o)));
}

static uint8_t *target_of(const op *o, const frame *f)
{
    size_t size = dtype_size(op_dtype(o));
    return o->target ? (uint8_t *)o->target + (f->offset - first_wanted(o)) * size : NULL;
}

slice result_destination(op *o, piece *p, const frame *f)
{
    if (o->plan || !fits(o, p, f) || !o->target || f->codec != CODEC_NONE || f->flags & FLAG_ZSTD)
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
        o->args.stream(o->args.stream_arg, (f->offset - first_wanted(o)) * size, values, len_bytes))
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

gkv_status result_take(op *o, piece *p, const frame *f, slice payload, fault *err)
{
    if (f->len_elems > 0 && o->plan) {
        TRY(rows_take(o, p, f, payload, err));
    } else if (f->len_elems > 0) {
        if (!fits(o, p, f))
            return fault_protocol(err, "values that do not fit '%s'", o->args.key);
        TRY(take_values(o, f, payload, err));
        p->received += f->len_elems;
    }
    p->version = f->version;
    p->batch = f->batch;
    if (f->flags & FLAG_LAST && !(f->flags & FLAG_NOT_YET) && o->wants_values &&
        p->received != p->span.len)
        return fault_protocol(err, "too few values of '%s'", o->args.key);
    return GKV_OK;
}

/* Narrows the pieces to the elements that are wanted. For none, the home still tells the version.
 */
static void clip_pieces(op *o)
{
    uint64_t first = first_wanted(o), end = first + o->args.out.len;
    size_t kept = 0;
    for (size_t i = 0; i < o->piece_count; i++) {
        span s = o->pieces[i].span;
        uint64_t from = max_u64(s.first, first), to = min_u64(s.first + s.len, end);
        if (from < to)
            o->pieces[kept++].span = (span){s.shard, from, to - from};
    }
    if (kept == 0)
        o->pieces[kept++].span.len = 0;
    o->piece_count = kept;
}

void pull_values(op *o, void (*then)(op *o))
{
    key *k = o->key;
    bool newer = o->args.flags & GKV_NEWER;
    pull_request asked = {
        .least = newer ? o->args.newer_than + 1 : 0,
        .aim = o->aim,
        .patience_us =
            o->aim ? FIRST_PATIENCE_US << min_u64(o->request->attempts, 6) : NEWER_PATIENCE_US,
    };
    if (op_has_rows(o)) {
        o->wants_values = true;
        rows_ask(o,
                 (frame){FRAME_PULL_ROWS, .version = asked.aim, .least_version = asked.least,
                         .patience_us = (double)asked.patience_us},
                 then);
        return;
    }
    if (!op_place(o, k->spec.len))
        return;
    clip_pieces(o);
    frame f = {FRAME_PULL, .array = o->args.array, .birth = k->birth,
               .priority = (int32_t)((uint32_t)k->spec.priority + (uint32_t)o->args.priority)};
    op_expect_values(o, &f);
    for (piece *p = o->pieces; p < o->pieces + o->piece_count; p++) {
        uint8_t room[sizeof asked];
        writer body = WRITER_ON(room);
        f.offset = p->span.first;
        asked.end = p->span.first + p->span.len;
        put_pull_request(&body, &asked);
        op_ask(o, p, f, &body);
    }
    op_wait(o, then);
}

static gkv_status check_patience(const op *o, fault *err)
{
    const worker *w = worker_of(o);
    if (o->request->cancelled || o->request->error.status != GKV_OK)
        return fault_set(err, GKV_E_INTERRUPTED, "the wait for a newer version was called off");
    if (w->now_us - o->request->submitted_us >= w->config.stall_timeout_us)
        return fault_set(err, GKV_E_TIMEOUT,
                         "no version above %" PRIu64 " came in %s (stall_timeout)",
                         o->args.newer_than, text_duration(w->config.stall_timeout_us).text);
    return GKV_OK;
}

static void after_pull(op *o)
{
    op_took_values(o);
    if (!o->failed && o->reply_flags & FLAG_LOOKUP) {
        o->looked_again = true;
        key_forget(o->key);
        op_requeue(o, false);
        return;
    }
    fault why;
    if (!o->failed && o->reply_flags & FLAG_NOT_YET) {
        if (check_patience(o, &why) == GKV_OK) {
            o->aim = 0;
            op_requeue(o, true);
            return;
        }
        op_explain(o, &why);
        op_note_failure(o, &why);
    }
    op_step_aside(o);
    pull_over(o);
}

void pull_start(op *o)
{
    pull_values(o, after_pull);
}
