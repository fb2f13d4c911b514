#include "replica/lifeline.h"

#include "replica/session.h"

#include <stdlib.h>

typedef struct kept_frame {
    list link;
    uint64_t number;
    frame frame;
    slice payload;
} kept_frame;

typedef enum lifeline_state { DETACHED, WAITING, PAYING, OPEN } lifeline_state;

struct lifeline {
    pool *buffers;
    endpoint worker_end;
    lifeline_loss_fn *lost;
    void *arg;

    lifeline_state state;
    void (*wake)(void *arg);
    void *wake_arg;
    bool is_broken; /* by a frame that the worker could not give or take */

    list unacknowledged; /* the oldest first */
    map debts;           /* by number: those that are acknowledged, but may yet be asked for */
    uint64_t sent, received;
    bool has_been_answered, owes_ack;
    uint64_t free_count;

    /* What is to go again. */
    kept_frame *repeat;
    writer fills; /* numbers */
};

lifeline *lifeline_new(pool *buffers, lifeline_loss_fn *lost, void *arg)
{
    lifeline *l = malloc(sizeof *l);
    if (!l)
        return NULL;
    *l = (lifeline){buffers, .lost = lost, arg};
    list_init(&l->unacknowledged);
    return l;
}

static void kept_frame_free(kept_frame *k)
{
    slice_drop(&k->payload);
    pool_release(k);
}

static void forgive(lifeline *l, uint64_t number)
{
    kept_frame *k = map_get(&l->debts, number);
    if (!k)
        return;
    map_remove(&l->debts, number);
    kept_frame_free(k);
}

/* A removal moves later cells up, so the same cell is looked at again. */
static void forgive_up_to(lifeline *l, uint64_t number)
{
    for (size_t cell = 0; l->debts.count > 0 && cell < l->debts.capacity; cell++)
        for (kept_frame *k; (k = l->debts.cells[cell].value) && k->number <= number;)
            forgive(l, k->number);
}

/* Frames up to `count` have arrived, and none up to `free_count` is a debt. */
static gkv_status let_go(lifeline *l, uint64_t count, uint64_t free_count, fault *err)
{
    if (count > l->sent)
        return fault_protocol(err, "an acknowledgement of frames that were not sent");
    if (free_count > l->free_count)
        forgive_up_to(l, l->free_count = free_count);
    LIST_EACH (kept_frame, k, &l->unacknowledged, link) {
        if (k->number > count || k == l->repeat)
            break;
        bool may_be_owed = k->number > l->free_count && may_become_debt(&k->frame);
        if (may_be_owed && !map_put(&l->debts, k->number, k))
            return fault_no_memory(err);
        list_remove(&k->link);
        if (!may_be_owed)
            kept_frame_free(k);
    }
    return GKV_OK;
}

void lifeline_free(lifeline *l)
{
    if (!l)
        return;
    l->repeat = NULL;
    let_go(l, l->sent, UINT64_MAX, &(fault){0});
    map_fini(&l->debts);
    writer_fini(&l->fills);
    free(l);
}

void lifeline_wake(void *arg)
{
    lifeline *l = arg;
    if (l->state != DETACHED)
        l->wake(l->wake_arg);
}

void lifeline_serve(lifeline *l, endpoint worker_end)
{
    l->worker_end = worker_end;
}

void lifeline_describe(const lifeline *l, errand *e)
{
    e->received = l->received;
    e->is_new = !l->has_been_answered;
}

void lifeline_give_up(lifeline *l, const fault *why, uint64_t now_us)
{
    l->worker_end.ops->closed(l->worker_end.self, why, now_us);
}

/* ---- Receiving ---- */

static gkv_status take_ack(lifeline *l, const frame *f, reader settled, fault *err)
{
    l->has_been_answered |= f->count > 0;
    TRY(let_go(l, f->count, f->offset, err));
    while (settled.len >= sizeof(uint64_t))
        forgive(l, get_u64(&settled));
    return GKV_OK;
}

static gkv_status take_resumption(lifeline *l, const frame *f, fault *err)
{
    bool goes_on = f->flags & FLAG_LAST;
    l->has_been_answered |= f->count > 0;
    l->fills.len = 0;
    TRY(let_go(l, f->count, goes_on ? f->count : 0, err));
    l->repeat = goes_on ? LIST_HEAD_OF(&l->unacknowledged, kept_frame, link) : NULL;
    if (goes_on && (l->repeat ? l->repeat->number - 1 : l->sent) != f->count)
        return fault_protocol(err, "the slot has lost frames that it had acknowledged");
    MAP_EACH (kept_frame, k, &l->debts)
        put_u64(&l->fills, k->number);
    l->state = goes_on ? OPEN : PAYING;
    return l->fills.failed ? fault_no_memory(err) : GKV_OK;
}

static slice destination(void *self, const frame *f)
{
    const lifeline *l = self;
    return l->state == OPEN ? l->worker_end.ops->destination(l->worker_end.self, f) : (slice){0};
}

static gkv_status take_frame(lifeline *l, const frame *f, slice *payload, uint64_t now_us,
                             fault *err)
{
    if (f->type == FRAME_RESUME && l->state != OPEN)
        return take_resumption(l, f, err);
    if (f->type == FRAME_ACK && l->state == OPEN)
        return take_ack(l, f, reader_of(payload->data, payload->len), err);
    l->received++;
    l->has_been_answered = l->owes_ack = true;
    return l->worker_end.ops->receive(l->worker_end.self, f, payload, now_us, err);
}

/* A server that has given up on this connection may itself be the one that is cut off. */
static gkv_status receive(void *self, const frame *f, slice *payload, uint64_t now_us, fault *err)
{
    lifeline *l = self;
    if (f->type == FRAME_FAIL && f->flags & FLAG_UNSIGNED) {
        get_farewell(f, &(reader){payload->data, payload->len}, "it", err);
        return err->status;
    }
    gkv_status status = take_frame(l, f, payload, now_us, err);
    l->is_broken |= status != GKV_OK;
    if (f->type != FRAME_ACK)
        lifeline_wake(l);
    return status;
}

/* ---- Sending ---- */

static void give(const kept_frame *k, frame *f, slice *payload)
{
    *f = k->frame;
    *payload = slice_ref(k->payload);
}

/* A copy, so that the caller's tensor is free as soon as it would be without a lifeline. */
static gkv_status give_new(lifeline *l, frame *f, slice *payload, uint64_t now_us, fault *err)
{
    slice own = {0};
    TRY(l->worker_end.ops->next(l->worker_end.self, f, &own, now_us, err));
    if (!f->type)
        return GKV_OK;
    kept_frame *k = pool_alloc(l->buffers, sizeof *k);
    bool ok = k && slice_copy(l->buffers, own.data, own.len, &k->payload);
    slice_drop(&own);
    if (!ok) {
        pool_release(k);
        return fault_no_memory(err);
    }
    k->number = ++l->sent;
    k->frame = *f;
    list_append(&l->unacknowledged, &k->link);
    give(k, f, payload);
    return GKV_OK;
}

static gkv_status next(void *self, frame *f, slice *payload, uint64_t now_us, fault *err)
{
    lifeline *l = self;
    if (l->owes_ack) {
        l->owes_ack = false;
        *f = (frame){FRAME_ACK, .count = l->received};
    } else if (l->state == PAYING && l->fills.len > 0) {
        l->fills.len -= sizeof(uint64_t);
        const kept_frame *k = map_get(&l->debts, *(const uint64_t *)(l->fills.data + l->fills.len));
        give(k, f, payload);
        *f = (frame){FRAME_FILL, .len_bytes = f->len_bytes, .count = k->number};
    } else if (l->state == OPEN && l->repeat) {
        give(l->repeat, f, payload);
        l->repeat = LIST_AFTER(&l->unacknowledged, l->repeat, kept_frame, link);
    } else if (l->state == OPEN && give_new(l, f, payload, now_us, err) != GKV_OK) {
        l->is_broken = true;
        return err->status;
    }
    return GKV_OK;
}

static void closed(void *self, const fault *why, uint64_t now_us)
{
    lifeline *l = self;
    l->state = DETACHED;
    l->repeat = NULL;
    (void)now_us;
    l->lost(l->arg, why, !l->is_broken && why->status != GKV_E_PROTOCOL);
}

/* Its first ACK tells the slot that this end has the connection too. */
endpoint lifeline_attach(lifeline *l, void (*wake)(void *arg), void *wake_arg)
{
    static const endpoint_ops ops = {destination, receive, next, closed};
    l->state = WAITING;
    l->wake = wake;
    l->wake_arg = wake_arg;
    l->owes_ack = true;
    wake(wake_arg);
    return (endpoint){&ops, l, l->worker_end.far_name};
}
