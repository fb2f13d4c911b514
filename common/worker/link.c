/* A worker's end of a connection: whose frame goes next, and whose answer has come. */
#include "base/text.h"
#include "wire/rows.h"
#include "worker/state.h"

#include <math.h>
#include <stdlib.h>

/* ---- What operations call ---- */

static bool make_pieces(op *o, size_t count)
{
    worker *w = worker_of(o);
    pool_release(o->pieces);
    o->pieces = pool_alloc(w->tools.pool, count * sizeof *o->pieces);
    o->piece_count = o->pieces ? count : 0;
    o->reply_flags = 0;
    for (size_t i = 0; i < o->piece_count; i++)
        o->pieces[i] = (piece){.op = o, .span = w->spans[i]};
    if (!o->pieces)
        op_fail_no_memory(o);
    return o->pieces != NULL;
}

bool op_place(op *o, uint64_t len)
{
    worker *w = worker_of(o);
    if (o->pair[1] != RANK_ANY) {
        w->spans[0] = (span){.shard = o->pair[1], .len = len};
        return make_pieces(o, 1);
    }
    if ((o->kind == GKV_INIT ? o->spec : &o->key->spec)->dim)
        return make_pieces(o, place_table(&w->layout, o->id, w->spans));
    if (!op_is_fence(o))
        return make_pieces(o, place_key(&w->layout, o->id, len, w->spans));
    /* A fence goes to every shard, so that it comes after whatever was sent to any. */
    for (uint32_t i = 0; i < layout_shards(&w->layout); i++)
        w->spans[i] = (span){.shard = i};
    return make_pieces(o, layout_shards(&w->layout));
}

piece *op_find_piece(op *o, uint32_t shard)
{
    for (piece *p = o->pieces; p < o->pieces + o->piece_count; p++)
        if (p->span.shard == shard)
            return p;
    return NULL;
}

static void note_progress(op *o)
{
    worker *w = worker_of(o);
    o->progress_us = w->now_us;
    list_remove(&o->in_flight);
    if (o->awaited > 0 && o->unsent == 0)
        list_append(&w->in_flight, &o->in_flight);
}

void op_ask(op *o, piece *p, frame f, writer *body)
{
    f.key = o->id;
    p->asked = f.type;
    p->awaited = true;
    o->awaited++;
    outbox_add(&worker_of(o)->links[p->span.shard]->out, &f, body);
}

void op_send_values(op *o)
{
    for (piece *p = o->pieces; p < o->pieces + o->piece_count; p++) {
        worker_link *c = worker_of(o)->links[p->span.shard];
        p->asked = o->header.type;
        p->awaited = true;
        o->awaited++;
        o->unsent++;
        c->out.broken |= !heap_push(&c->sending, o->header.priority, p);
        c->out.wake(c->out.wake_arg);
    }
}

static void go_on(op *o)
{
    note_progress(o);
    if (o->awaited == 0 && o->unsent == 0)
        o->then(o);
}

void op_wait(op *o, void (*then)(op *o))
{
    o->then = then;
    go_on(o);
}

void op_answered(op *o, piece *p)
{
    p->awaited = false;
    o->awaited--;
    go_on(o);
}

void call_start(op *o)
{
    worker *w = worker_of(o);
    o->running = true;
    o->progress_us = w->now_us;
    if (!o->call.one_way) {
        w->next_call = w->next_call % (WHY_CALL - 1) + 1;
        o->call.frame.call = w->next_call;
    }
    outbox *out = &w->links[o->call.shard]->out;
    outbox_add(out, &o->call.frame, &o->call.body);
    if (o->call.one_way)
        op_finish(o);
    else
        out->broken |= !map_put(&w->calls, o->call.frame.call, o);
}

/* ---- Answers ---- */

/* The operation that awaits this shard's answer about a key. */
static piece *addressee(const worker_link *c, const frame *f)
{
    const key *k = map_get(&c->worker->keys, f->key);
    op *o = k ? LIST_HEAD_OF(&k->ops, op, in_key) : NULL;
    piece *p = o && o->running && o->pieces ? op_find_piece(o, c->shard) : NULL;
    return p && p->awaited ? p : NULL;
}

static void take_refusal(const worker_link *c, op *o, reader *body)
{
    fault why;
    get_fault(body, &why);
    if (why.status == GKV_E_MEMORY || why.status == GKV_E_SYSTEM)
        fault_prefix(&why, "on %s", c->label);
    op_explain(o, &why);
    /* A key that was deleted and made again is looked up once more, and then it is no failure. */
    bool stale = why.status == GKV_E_NOT_FOUND && o->key && o->key->known && !o->looked_again &&
                 (o->kind == GKV_PULL || o->kind == GKV_SET);
    if (stale)
        o->reply_flags |= FLAG_LOOKUP;
    else
        op_note_failure(o, &why);
}

static gkv_status take_call_answer(worker_link *c, const frame *f, reader *body, fault *err)
{
    worker *w = c->worker;
    if (f->call == WHY_CALL) {
        stall_explained(w, f->type == FRAME_REPLY ? get_text(body, FAULT_MESSAGE_BYTES) : "");
        return GKV_OK;
    }
    op *o = map_get(&w->calls, f->call);
    if (!o || o->call.shard != c->shard)
        return fault_protocol(err, "an answer to a call that was not made");
    window_observe(&c->window, w->now_us - o->progress_us);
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
    if (o->result.skipped || !o->lending)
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

/* Lets the pieces go on that may have been waiting for this one's results. */
static void follow_results(op *o, const piece *answered)
{
    const piece *end = o->pieces + o->piece_count;
    double before = o->slowest;
    o->slowest = 1;
    for (const piece *p = o->pieces; p < end; p++)
        if (p->received > 0)
            o->slowest = fmin(o->slowest, (double)p->received / (double)p->span.len);
    for (const piece *p = o->pieces; p < end; p++) {
        worker_link *c = worker_of(o)->links[p->span.shard];
        if ((p == answered || o->slowest > before) && heap_top(&c->sending) == p)
            c->out.wake(c->out.wake_arg);
    }
}

static bool fits_question(uint8_t answer, uint8_t asked)
{
    bool gets_results = asked == FRAME_PUSH || asked == FRAME_PULL || asked == FRAME_PUSH_ROWS ||
                        asked == FRAME_PULL_ROWS;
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
    if (f->type == FRAME_REFUSAL) {
        take_refusal(c, o, &body);
    } else if (f->type == FRAME_RESULT) {
        TRY(result_take(o, p, f, payload, err));
        if (o->unsent > 0)
            follow_results(o, p);
    } else if (p->asked == FRAME_DECLARE) {
        TRY(key_take_description(o, f, &body, err));
    } else {
        p->version = f->version;
    }
    o->reply_flags |= f->flags & ~(uint32_t)FLAG_LOOKUP;
    if (f->type == FRAME_RESULT && !(f->flags & FLAG_LAST))
        note_progress(o);
    else
        op_answered(o, p);
    return GKV_OK;
}

static gkv_status dispatch(worker_link *c, const frame *f, slice payload, fault *err)
{
    worker *w = c->worker;
    reader body = reader_of(payload.data, payload.len);
    switch (f->type) {
    case FRAME_RECEIPT:
        if (!pacer_receipt(&w->pacer, &c->window, w->now_us))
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
        return f->call ? take_call_answer(c, f, &body, err) : take_key_answer(c, f, payload, err);
    default:
        return fault_protocol(err, "a frame of type %u, which is not for a worker", f->type);
    }
}

/* ---- The endpoint ---- */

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
    piece *p = f->type == FRAME_RESULT ? addressee(self, f) : NULL;
    return p ? result_destination(p->op, p, f) : (slice){0};
}

static gkv_status receive(void *self, const frame *f, slice *payload, uint64_t now_us, fault *err)
{
    worker *w = begin_event(self, now_us);
    gkv_status status = worker_failure(w) ? GKV_OK : dispatch(self, f, *payload, err);
    end_event(w);
    return status;
}

static void send_piece(worker_link *c, piece *p, frame *f, slice *payload)
{
    worker *w = c->worker;
    op *o = p->op;
    c->begun += !p->begun && !p->opened;
    bool last = piece_next_frame(p, c, f, payload);
    if (worker_failure(w)) {
        slice_drop(payload);
        f->type = 0;
        return;
    }
    f->len_bytes = (uint32_t)payload->len;
    if (!c->local &&
        pacer_sent(&w->pacer, &c->window, FRAME_HEADER_BYTES + payload->len, w->now_us))
        f->flags |= FLAG_RECEIPT;
    if (o->request->loan.returned) {
        o->request->last_sent_us = w->now_us;
        if (!o->request->first_sent_us)
            o->request->first_sent_us = w->now_us;
    }
    if (!last)
        return;
    heap_pop(&c->sending);
    c->begun--;
    if (--o->unsent == 0) {
        op_sent(o);
        go_on(o);
    }
}

/* A piece that runs ahead of other ranks' or other shards' only takes the link from them.
 * Waiting for them is safe once results show that all have begun, unless this piece has overtaken
 * another: ranks may differ in their priorities, and then they could be waiting for that one. */
static bool may_send(const worker_link *c, const piece *p)
{
    bool keeps_step = !c->local && c->begun == 1 && window_is_near(&c->window);
    return pacer_allows(&c->worker->pacer, &c->window) && !(keeps_step && piece_runs_ahead(p));
}

static gkv_status next(void *self, frame *f, slice *payload, uint64_t now_us, fault *err)
{
    worker_link *c = self;
    if (c->out.broken)
        return fault_no_memory(err);
    piece *p = heap_top(&c->sending);
    if (outbox_next(&c->out, f, payload) || !p || !may_send(c, p))
        return GKV_OK;
    worker *w = begin_event(c, now_us);
    send_piece(c, p, f, payload);
    end_event(w);
    return GKV_OK;
}

static void closed(void *self, const fault *why, uint64_t now_us)
{
    worker_link *c = self;
    worker *w = c->worker;
    if (worker_failure(w))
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

const endpoint_ops link_ops = {destination, receive, next, closed};
