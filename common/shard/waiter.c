#include "shard/waiter.h"

#include "shard/access.h"
#include "shard/declare.h"

waiter *waiter_new(waiter_kind kind, peer *from, part *p, const frame *asked)
{
    waiter *w = pool_alloc(p->job->shard->tools.pool, sizeof *w);
    if (!w)
        return NULL;
    w->kind = kind;
    w->peer = from;
    w->part = p;
    w->asked = *asked;
    w->since_us = p->job->shard->now_us;
    list_init(&w->chore.link);
    list_append(&p->waiters, &w->in_part);
    list_append(&p->job->waiters, &w->in_job);
    p->job->shard->waiting_pulls += kind == WAIT_PULL;
    return w;
}

waiter *waiter_find(const part *p, waiter_kind kind, const peer *from)
{
    LIST_EACH (waiter, w, &p->waiters, in_part)
        if (w->kind == kind && (!from || w->peer == from))
            return w;
    return NULL;
}

void waiter_become(waiter *w, waiter_kind kind)
{
    w->part->job->shard->waiting_pulls += (size_t)((kind == WAIT_PULL) - (w->kind == WAIT_PULL));
    w->kind = kind;
}

void waiter_free(waiter *w)
{
    job *j = w->part->job;
    if (w->kind == WAIT_SET) {
        array_clear(&w->set.value);
        account_release(&j->memory, w->set.reserved_bytes);
    }
    row_frames_drop(&w->rows, j);
    j->shard->waiting_pulls -= w->kind == WAIT_PULL;
    list_remove(&w->chore.link);
    list_remove(&w->in_part);
    list_remove(&w->in_job);
    pool_release(w);
}

void waiters_forget(job *j, const peer *p)
{
    bool declaring = false;
    LIST_EACH (waiter, w, &j->waiters, in_job) {
        if (w->peer != p)
            continue;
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
    LIST_EACH (part, p, &j->keys, link) {
        if (!p->data)
            declarations_settle(p);
        else
            access_settle(p);
    }
}
