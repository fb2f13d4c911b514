#include "shard/waiter.h"

#include "shard/access.h"
#include "shard/declare.h"
#include "shard/pin.h"

static uint64_t name_of(const part *p, waiter_kind kind)
{
    return p->serial * 8 + kind;
}

/* A peer has one of a kind on a part, but for calls and for what waits its turn. */
static bool enlist(waiter *w)
{
    map *known = &w->peer->waiters.by_part;
    uint64_t name = name_of(w->part, w->kind);
    w->part->job->shard->waiting_pulls += w->kind == WAIT_PULL;
    return w->kind == WAIT_TURN || w->asked.call || map_get(known, name) || map_put(known, name, w);
}

static void delist(waiter *w)
{
    w->part->job->shard->waiting_pulls -= w->kind == WAIT_PULL;
    if (waiter_find(w->part, w->kind, w->peer) == w)
        map_remove(&w->peer->waiters.by_part, name_of(w->part, w->kind));
}

waiter *waiter_new(waiter_kind kind, peer *from, part *p, const frame *asked)
{
    job *j = p->job;
    waiter *w = pool_alloc(j->shard->tools.pool, sizeof *w);
    if (!w)
        return NULL;
    w->kind = kind;
    w->peer = from;
    w->part = p;
    w->asked = *asked;
    w->since_us = j->shard->now_us;
    list_init(&w->chore.link);
    list_append(&p->waiters, &w->in_part);
    list_append(&j->waiters, &w->in_job);
    list_append(&from->waiters.all, &w->in_peer);
    if (list_empty(&p->in_waited_on))
        list_append(&j->waited_on, &p->in_waited_on);
    if (enlist(w))
        return w;
    waiter_free(w);
    return NULL;
}

waiter *waiter_find(const part *p, waiter_kind kind, const peer *from)
{
    if (from)
        return map_get(&from->waiters.by_part, name_of(p, kind));
    LIST_EACH (waiter, w, &p->waiters, in_part)
        if (w->kind == kind)
            return w;
    return NULL;
}

/* The map has just had room for it. */
void waiter_become(waiter *w, waiter_kind kind)
{
    delist(w);
    w->kind = kind;
    enlist(w);
}

void waiter_free(waiter *w)
{
    if (w->kind == WAIT_SET) {
        array_clear(&w->set.value);
        account_release(peer_account(w->peer), MEMORY_WORKING, w->set.reserved_bytes);
    }
    if (w->progress.writing)
        part_note(w->part, (change){CHANGE_TEAR, .tear = TORN_BY_RUN});
    pin_free(w->answer);
    row_frames_drop(&w->rows);
    delist(w);
    list_remove(&w->chore.link);
    list_remove(&w->in_part);
    list_remove(&w->in_job);
    list_remove(&w->in_peer);
    pool_release(w);
}

void waiters_forget(job *j, const peer *p)
{
    bool declaring = false;
    LIST_EACH (waiter, w, &p->waiters.all, in_peer) {
        if (w->kind == WAIT_CREATE)
            part_empty(w->part);
        declaring |= w->kind == WAIT_CREATE || w->kind == WAIT_DECLARE;
        waiter_free(w);
    }
    if (declaring)
        waiters_reconsider(j);
}

void waiters_reconsider(job *j)
{
    LIST_EACH (part, p, &j->waited_on, in_waited_on) {
        if (!p->data)
            declarations_settle(p);
        else if (list_empty(&p->waiters))
            list_remove(&p->in_waited_on);
        else
            access_settle(p);
    }
}
