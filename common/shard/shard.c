#include "shard/shard.h"

#include "base/text.h"
#include "shard/access.h"
#include "shard/backlog.h"
#include "shard/following.h"
#include "shard/members.h"
#include "shard/mirror.h"
#include "shard/pin.h"
#include "shard/prefetch.h"
#include "shard/restore.h"
#include "shard/view.h"

#include <stdlib.h>

#define IDLE_TICK_US 250000
#define BUSY_TICK_US 10000
#define TRIM_PERIOD_US 20000000
#define SPARE_BUFFER_BYTES (16 * MIB) /* beyond what the jobs have reserved */

/* For headers and messages that a client has asked for and not read. */
#define MOST_UNREAD_BYTES (256 * MIB)

/* A member's pulls refer to pages without pinning them, and it has one of each key at a time. */
static bool has_too_much_unread(const peer *p, const frame *f)
{
    return p->out.own_bytes + p->pins.own_bytes > MOST_UNREAD_BYTES ||
           (f->type == FRAME_PULL && p->job &&
            p->out.value_bytes > job_get_stats(p->job).memory_bytes + MOST_UNREAD_BYTES);
}

static gkv_status receive(void *self, const frame *f, slice *payload, uint64_t now_us, fault *err)
{
    peer *p = self;
    p->shard->now_us = now_us;
    if (has_too_much_unread(p, f))
        return fault_protocol(err, "the client keeps asking and does not read the answers");
    return backlog_receive(p, f, payload, err);
}

static gkv_status next(void *self, frame *f, slice *payload, uint64_t now_us, fault *err)
{
    (void)now_us;
    peer *p = self;
    if (p->backlog.ending.status != GKV_OK)
        return (*err = p->backlog.ending).status;
    pins_feed(p);
    if (p->out.broken)
        return fault_set(err, GKV_E_MEMORY, "a server ran out of memory");
    if (!outbox_next(&p->out, f, payload) || !p->job)
        return GKV_OK;
    p->job->stats.wire_bytes_out +=
        f->type == FRAME_RESULT || f->type == FRAME_RETURN ? payload->len : 0;
    if (p->job->is_view)
        view_serve(p->job);
    return GKV_OK;
}

static void closed(void *self, const fault *why, uint64_t now_us)
{
    peer *p = self;
    p->shard->now_us = now_us;
    backlog_close(p, why);
}

static void foresee(void *self, const uint64_t *keys, size_t count)
{
    const peer *p = self;
    if (p->job)
        parts_prefetch(p->job, keys, count);
}

bool shard_connect(shard *s, const visitor *client, endpoint *out)
{
    static const endpoint_ops ops = {
        .receive = receive, .next = next, .closed = closed, .foresee = foresee};
    peer *p = calloc(1, sizeof *p);
    if (!p)
        return false;
    p->shard = s;
    p->out = (outbox){.tools = &s->tools, .wake = client->wake, .wake_arg = client->wake_arg};
    p->who = client->greeting->who;
    p->version = client->greeting->version;
    p->timeout_us = client->greeting->timeout_us;
    p->rights = *client->rights;
    p->traits = client->traits;
    text_copy(p->address, sizeof p->address, client->address);
    list_init(&p->waiters.all);
    list_init(&p->pins.all);
    list_init(&p->pins.streaming);
    list_init(&p->backlog.frames);
    list_init(&p->backlog.link);
    s->peer_count++;
    *out = (endpoint){&ops, p, p->who.name};
    return true;
}

shard *shard_new(const shard_config *config, uint64_t clock_origin_us)
{
    shard *s = calloc(1, sizeof *s);
    if (!s)
        return NULL;
    s->config = *config;
    s->clock_origin_us = clock_origin_us;
    list_init(&s->jobs);
    list_init(&s->busy);
    list_init(&s->pinning);
    if (scratch_init(&s->tools, config->kernels))
        return s;
    shard_free(s);
    return NULL;
}

void shard_free(shard *s)
{
    if (!s)
        return;
    LIST_EACH (job, j, &s->jobs, link)
        job_free(j);
    delta_coder_free(s->delta_coder);
    scratch_fini(&s->tools);
    free(s);
}

void shard_use_waker(shard *s, void (*wake)(void *arg), void *arg)
{
    s->wake = wake;
    s->wake_arg = arg;
}

bool shard_has_work(const shard *s)
{
    return !list_empty(&s->busy);
}

bool shard_work(shard *s, uint64_t now_us)
{
    job *j = LIST_POP(&s->busy, job, in_busy);
    if (!j)
        return false;
    s->now_us = now_us;
    j->users++;
    bool has_chore = !list_empty(&j->chores);
    if (has_chore)
        chores_step(j);
    if ((has_chore || backlog_resume(j)) && list_empty(&j->in_busy))
        list_append(&s->busy, &j->in_busy);
    job_unuse(j);
    return !list_empty(&s->busy);
}

/* Buffers that nothing is reserved for any more would otherwise stand outside the limit. */
static void free_spare_buffers(shard *s)
{
    uint64_t reserved_bytes = SPARE_BUFFER_BYTES;
    LIST_EACH (job, j, &s->jobs, link)
        reserved_bytes += j->memory.stored_bytes + j->shelf.press.memory.stored_bytes +
                          j->memory.kept_bytes + j->checkpoints.borrowed_bytes +
                          (j->users ? ALLOWANCE_BYTES : 0);
    s->shrinking = pool_shrink(s->tools.pool, reserved_bytes);
    if (s->now_us - s->trimmed_us >= TRIM_PERIOD_US) {
        s->trimmed_us = s->now_us;
        pool_trim(s->tools.pool);
    }
}

void shard_tick(shard *s, uint64_t now_us)
{
    s->now_us = now_us;
    pins_give_way(s);
    LIST_EACH (job, j, &s->jobs, link) {
        fault why;
        if (!list_empty(&j->shelf.all) && check_served_here(s, j->name, &why) != GKV_OK)
            subscribers_dismiss(j, &why);
        press_give_way(&j->shelf.press);
        if (!list_empty(&j->backlogs))
            job_wake(j);
        if (!list_empty(&j->chores))
            continue;
        slot_give_way(&j->slot);
        roster_tick(&j->roster, now_us);
        pulls_expire(j);
    }
    free_spare_buffers(s);
}

void shard_forgive(shard *s, uint64_t pause_us, uint64_t now_us)
{
    LIST_EACH (job, j, &s->jobs, link)
        roster_forgive(&j->roster, pause_us, now_us);
}

uint64_t shard_tick_period_us(const shard *s)
{
    return s->waiting_pulls || s->shrinking ? BUSY_TICK_US : IDLE_TICK_US;
}

void shard_fail(shard *s, const fault *why)
{
    while (shard_work(s, s->now_us))
        continue;
    LIST_EACH (job, j, &s->jobs, link) {
        restore_call_off(j);
        while (job_live_run(j)) /* another may have been waiting for it to end */
            job_fail(j, why);
        gathering_dismiss(&j->roster.gathering, why);
    }
}

void shard_default(shard *s, const fault *why)
{
    LIST_EACH (job, j, &s->jobs, link)
        job_fail(j, why);
}

bool shard_knows_job(const shard *s, const char *name)
{
    const job *j = job_find(s, name);
    return j && job_is_known(j);
}

size_t shard_peer_count(const shard *s)
{
    return s->peer_count;
}

pool *shard_pool(const shard *s)
{
    return s->tools.pool;
}
