#include "worker/push.h"

#include "worker/clip.h"
#include "worker/tensor.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool brings_values(const op *o)
{
    return o->source.owner && o->args.weight > 0;
}

bool push_is_sound(const op *o)
{
    const key_spec *spec = &o->key->spec;
    if (spec->optimizer == OPTIMIZER_NONE || !brings_values(o) || !dtypes[spec->dtype].is_float)
        return true;
    double limit = dtypes[o->step.header.dtype].max_finite;
    if (spec->codec != CODEC_NONE)
        limit = fmin(limit, codec_limit(spec->codec));
    slice values = o->cargo->values(o);
    uint64_t len = values.len / dtype_size(o->step.header.dtype);
    return worker_of(o)->tools.kernels->within(o->step.header.dtype, values.data, limit, len);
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
    /* A gather of lists may have gaps, which its caller judges. */
    if (o->step.reply_flags & FLAG_ORPHAN && o->kind != OP_GATHER) {
        fault why;
        if (o->kind == GKV_BROADCAST)
            fault_format(&why, GKV_E_LOST, "the run goes on without its root, rank %d",
                         o->args.root);
        else if (op_is_transfer(o))
            fault_format(&why, GKV_E_LOST, "the run goes on without its sender, rank %u",
                         o->pair[0]);
        else
            fault_format(&why, GKV_E_LOST,
                         "it lacks the block of a rank that drains or has been lost");
        op_explain(o, &why);
        op_fail(o, &why);
        return;
    }
    if (o->step.reply_flags & FLAG_OVERFLOW)
        log_warn(worker_of(o)->config.log,
                 "key '%s': the update overflowed, and some elements kept their old values",
                 o->args.key);
    if (o->holds & HOLDS_LOAN) {
        op_took_values(o);
        o->result.overflowed = o->step.reply_flags & FLAG_OVERFLOW;
        for (op *merged = o->next_merged; merged; merged = merged->next_merged)
            share_result(o, merged);
    }
    op_finish(o);
}

/* The tensor is then lent until the others have their results, which only a network makes long. */
static bool may_sum_in_place(const op *o)
{
    const worker *w = worker_of(o);
    return o->kind == GKV_ALLREDUCE && o->args.in.data == o->args.out.data &&
           w->spread.ranks_have_shards && w->network_pacer.links == 0;
}

void contribute(op *o, frame header, bool skips)
{
    key *k = o->key;
    if (!k->spec.dim && codec_feeds_back(k->spec.codec) && !key_residual(k, k->spec.len)) {
        op_fail_no_memory(o);
        return;
    }
    if (!o->cargo->place(o))
        return;
    header.type = o->cargo->push_type;
    header.epoch = worker_of(o)->epoch;
    header.key = o->id;
    header.weight = o->args.weight;
    header.priority = op_priority(o);
    header.flags = (skips ? FLAG_SKIP : 0) | (skips || !brings_values(o) ? FLAG_EMPTY : 0);
    if (op_is_clipped(o)) {
        header.flags |= FLAG_CLIP;
        clip_expect(o);
    }
    header.flags |= o->args.flags & GKV_UNUSED ? FLAG_UNUSED : 0;
    if (o->args.out.dtype) {
        header.flags |= FLAG_WANT | (may_sum_in_place(o) ? FLAG_IN_PLACE : 0);
        op_expect_values(o, &header);
    }
    op_send_values(o, &header);
    if (!worker_failure(worker_of(o)))
        op_wait(o, after_round);
}

void push_start(op *o)
{
    key *k = o->key;
    frame header = {.dtype = o->step.header.dtype,
                    .batch = o->request->batch,
                    .round = key_counts(worker_of(o), k)->rounds++,
                    .birth = k->birth};
    contribute(o, header, o->request->skips || o->args.flags & GKV_SKIP);
}
