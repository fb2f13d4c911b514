#include "worker/results.h"

#include "worker/clip.h"
#include "worker/keys.h"
#include "worker/relay.h"
#include "worker/rows.h"
#include "worker/send.h"
#include "worker/stall.h"
#include "worker/tensor.h"

#include <math.h>
#include <stdlib.h>

/* The operation that awaits this shard's answer about a key. */
static piece *addressee(const worker_link *c, const frame *f)
{
    const key *k = map_get(&c->worker->keys, f->key);
    op *o = k ? key_head(k) : NULL;
    piece *p = o && o->state != OP_QUEUED && o->step.pieces ? op_find_piece(o, c->index) : NULL;
    return p && p->awaited ? p : NULL;
}

slice answer_destination(const worker_link *c, const frame *f)
{
    if (f->type == FRAME_RETURN)
        return relay_destination(c, f);
    piece *p = f->type == FRAME_RESULT ? addressee(c, f) : NULL;
    return p && p->op->cargo->destination ? p->op->cargo->destination(p->op, p, f) : (slice){0};
}

static void take_refusal(const worker_link *c, op *o, reader *body)
{
    fault why;
    get_fault(body, &why);
    if (why.status == GKV_E_MEMORY || why.status == GKV_E_SYSTEM)
        fault_prefix(&why, "on %s", c->label);
    op_explain(o, &why);
    /* A key that was deleted and made again is looked up once more, and then it is no failure. */
    bool stale = why.status == GKV_E_NOT_FOUND && o->request->reading != READ_FETCHING && o->key &&
                 o->key->known && !o->looked_again && o->state != OP_LOOKING_UP &&
                 (o->kind == GKV_PULL || o->kind == GKV_SET || o->kind == GKV_CONFIGURE ||
                  (o->kind == GKV_DELETE && !worker_of(o)->config.observer));
    if (stale)
        o->step.reply_flags |= FLAG_LOOKUP;
    else
        op_note_failure(o, &why);
}

static gkv_status take_call_answer(worker_link *c, const frame *f, reader *body, fault *err)
{
    worker *w = c->worker;
    if (f->call == WHY_CALL) {
        const char *text = get_text(body, FAULT_MESSAGE_BYTES);
        uint64_t disk_idle_us = get_u64(body);
        bool known = f->type == FRAME_REPLY && !body->failed;
        stall_explained(w, c->label, known ? text : "", known ? disk_idle_us : UINT64_MAX);
        return GKV_OK;
    }
    op *o = map_get(&w->calls, f->call);
    if (!o || o->call.shard != c->index)
        return fault_protocol(err, "an answer to a call that was not made");
    window_observe(&c->window, w->now_us - o->step.progress_us);
    if (f->type == FRAME_REFUSAL)
        take_refusal(c, o, body);
    else
        put_bytes(&o->call.body, body->data, body->len);
    if (o->call.body.failed)
        return fault_no_memory(err);
    op_finish(o);
    return GKV_OK;
}

static gkv_status take_skipped(op *o, reader *body, fault *err)
{
    size_t count = body->len / sizeof(uint32_t);
    if (count == 0 || count > GKV_MAX_RANKS)
        return fault_protocol(err, "malformed list of ranks");
    if (o->result.skipped || !(o->holds & HOLDS_LOAN))
        return GKV_OK;
    int *ranks = malloc(count * sizeof *ranks);
    if (!ranks)
        return fault_no_memory(err);
    for (size_t i = 0; i < count; i++)
        ranks[i] = get_i32(body);
    o->result.skipped = ranks;
    o->result.skipped_count = count;
    return GKV_OK;
}

static gkv_status result_take(op *o, piece *p, const frame *f, slice payload, fault *err)
{
    if (f->len_elems > 0)
        TRY(o->cargo->take(o, p, f, payload, err));
    p->version = f->version;
    p->batch = f->batch;
    p->fresh = f->flags & FLAG_FRESH;
    p->pin = f->flags & FLAG_PIN ? f->pin : 0;
    if (f->flags & FLAG_LAST && !(f->flags & FLAG_NOT_YET) && !rows_come_sparse(o) &&
        p->received != piece_wanted(p).len)
        return fault_protocol(err, "too few values of '%s'", o->args.key);
    return GKV_OK;
}

/* Lets the pieces go on that may have been waiting for this one's results. */
static void follow_results(op *o, const piece *answered)
{
    const piece *end = o->step.pieces + o->step.piece_count;
    double before = o->step.slowest;
    o->step.slowest = 1;
    for (const piece *p = o->step.pieces; p < end; p++)
        if (p->received > 0 && !p->flow.leg)
            o->step.slowest = fmin(o->step.slowest, (double)p->received / (double)p->span.len);
    for (const piece *p = o->step.pieces; p < end; p++)
        if (p == answered || o->step.slowest > before)
            link_nudge(&p->flow);
}

static bool fits_question(uint8_t answer, uint8_t asked)
{
    bool gets_results = asked == FRAME_PUSH || asked == FRAME_PULL || asked == FRAME_PUSH_ROWS ||
                        asked == FRAME_PULL_ROWS || asked == FRAME_FETCH;
    return answer == FRAME_REFUSAL || (answer != FRAME_REPLY) == gets_results;
}

static gkv_status take_key_answer(worker_link *c, const frame *f, slice payload, fault *err)
{
    reader body = reader_of(payload.data, payload.len);
    piece *p = addressee(c, f);
    if (!p)
        return fault_protocol(err, "an answer about a key that nothing was asked of");
    if (!fits_question(f->type, p->asked))
        return fault_protocol(err, "an answer of type %u to a frame of type %u", f->type, p->asked);
    op *o = p->op;
    if (f->type == FRAME_SKIPPED)
        return take_skipped(o, &body, err);
    if (f->type == FRAME_SQUARES)
        return clip_take(p, &body, err);
    if (f->type == FRAME_REFUSAL) {
        take_refusal(c, o, &body);
    } else if (f->type == FRAME_RESULT) {
        TRY(result_take(o, p, f, payload, err));
        if (o->step.unsent > 0)
            follow_results(o, p);
    } else if (p->asked == FRAME_DECLARE) {
        TRY(key_take_description(o, f, &body, err));
    } else {
        p->version = f->version;
    }
    o->step.reply_flags |= f->flags & ~(uint32_t)FLAG_LOOKUP;
    if (f->type != FRAME_RESULT || f->flags & FLAG_LAST) {
        p->awaited = false;
        o->step.awaited--;
    }
    op_progress(o);
    return GKV_OK;
}

gkv_status answer_take(worker_link *c, const frame *f, slice payload, fault *err)
{
    worker *w = c->worker;
    reader body = reader_of(payload.data, payload.len);
    switch (f->type) {
    case FRAME_RECEIPT:
        if (!pacer_receipt(c->pacer, &c->window, w->now_us))
            return fault_protocol(err, "a receipt for nothing");
        if (heap_top(&c->sending))
            c->out.wake(c->out.wake_arg);
        return GKV_OK;
    case FRAME_NOTICE:
        log_warn(w->config.log, "%s", get_text(&body, FAULT_MESSAGE_BYTES));
        return GKV_OK;
    case FRAME_FAIL:
        get_farewell(f, &body, c->label, err);
        worker_fail(w, err, 0);
        return GKV_OK;
    case FRAME_REPLY:
    case FRAME_REFUSAL:
    case FRAME_RESULT:
    case FRAME_SKIPPED:
    case FRAME_SQUARES:
        return f->call ? take_call_answer(c, f, &body, err) : take_key_answer(c, f, payload, err);
    default:
        return relay_take(c, f, payload, err);
    }
}
