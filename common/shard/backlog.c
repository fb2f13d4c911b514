#include "shard/backlog.h"

#include "shard/chore.h"
#include "shard/members.h"
#include "shard/routes.h"

#include <stdlib.h>

#define MOST_BACKLOG_BYTES (512 * MIB) /* of one peer: twice the largest window */
#define FRAMES_PER_TURN 64

typedef struct kept_frame {
    list link;
    frame frame;
    slice payload;
} kept_frame;

static bool must_wait(const job *j, const frame *f)
{
    if (!list_empty(&j->chores))
        return true;
    if (j->restoring.loading)
        return route_effect(f) != STANDS_ASIDE;
    const checkpoints *c = &j->checkpoints;
    return (c->cramped || c->borrowed_bytes) && route_effect(f) == ALTERS &&
           (c->cramped || budget_is_overdrawn(j->memory.budget));
}

static gkv_status keep(peer *p, const frame *f, slice payload, fault *err)
{
    pool *from = p->shard->tools.pool;
    if (p->backlog.bytes > MOST_BACKLOG_BYTES)
        return fault_protocol(err, "the client keeps sending and does not wait for receipts");
    kept_frame *k = pool_alloc(from, sizeof *k);
    if (k && payload.owner)
        k->payload = slice_ref(payload);
    if (!k || (!payload.owner && !slice_copy(from, payload.data, payload.len, &k->payload))) {
        pool_release(k);
        return fault_no_memory(err);
    }
    k->frame = *f;
    list_append(&p->backlog.frames, &k->link);
    p->backlog.bytes += sizeof *k + payload.len;
    if (list_empty(&p->backlog.link))
        list_append(&p->job->backlogs, &p->backlog.link);
    return GKV_OK;
}

static bool is_ignored(const peer *p)
{
    return p->dismissed || (p->backlog.ending.status != GKV_OK && !p->backlog.closed);
}

gkv_status backlog_receive(peer *p, const frame *f, slice *payload, fault *err)
{
    if (is_ignored(p))
        return GKV_OK;
    bool waits = p->job && (must_wait(p->job, f) ||
                            (!list_empty(&p->backlog.frames) && route_effect(f) != STANDS_ASIDE));
    return waits ? keep(p, f, *payload, err) : route_frame(p, f, payload, err);
}

static kept_frame *take_first(peer *p)
{
    kept_frame *k = LIST_POP(&p->backlog.frames, kept_frame, link);
    if (k)
        p->backlog.bytes -= sizeof *k + k->payload.len;
    return k;
}

static void kept_frame_free(kept_frame *k)
{
    slice_drop(&k->payload);
    pool_release(k);
}

static void peer_free(peer *p, const fault *why)
{
    for (kept_frame *k; (k = take_first(p));)
        kept_frame_free(k);
    list_remove(&p->backlog.link);
    if (p->job)
        job_detach(p, why);
    outbox_clear(&p->out);
    map_fini(&p->waiters.by_part);
    map_fini(&p->pins.by_id);
    p->shard->peer_count--;
    free(p);
}

static void wake_nobody(void *arg)
{
    (void)arg;
}

void backlog_close(peer *p, const fault *why)
{
    job *j = p->job;
    if (!j ||
        (list_empty(&j->chores) && (list_empty(&p->backlog.frames) || list_empty(&j->in_busy)))) {
        peer_free(p, why);
        return;
    }
    p->dismissed |= is_ignored(p);
    p->backlog.closed = true;
    p->backlog.ending = *why;
    p->out.wake = wake_nobody;
    if (list_empty(&p->backlog.link))
        list_append(&j->backlogs, &p->backlog.link);
}

static bool has_frame_due(const peer *p)
{
    const kept_frame *k = LIST_HEAD_OF(&p->backlog.frames, kept_frame, link);
    return k && !must_wait(p->job, &k->frame);
}

static void route_first(peer *p)
{
    kept_frame *k = take_first(p);
    fault why;
    if (!is_ignored(p) && route_frame(p, &k->frame, &k->payload, &why) != GKV_OK) {
        p->backlog.ending = why;
        p->dismissed |= p->backlog.closed;
        p->out.wake(p->out.wake_arg);
    }
    kept_frame_free(k);
}

bool backlog_resume(job *j)
{
    peer *p = LIST_HEAD_OF(&j->backlogs, peer, backlog.link);
    while (p && !has_frame_due(p) && !p->backlog.closed)
        p = LIST_AFTER(&j->backlogs, p, peer, backlog.link);
    if (!p)
        return false;
    for (int n = 0; n < FRAMES_PER_TURN && has_frame_due(p); n++)
        route_first(p);
    list_remove(&p->backlog.link);
    if (p->backlog.closed && !has_frame_due(p) && list_empty(&j->chores))
        peer_free(p, &p->backlog.ending);
    else if (p->backlog.closed || !list_empty(&p->backlog.frames))
        list_append(&j->backlogs, &p->backlog.link);
    return true;
}
