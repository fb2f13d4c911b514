#include "shard/shard.h"

#include "base/text.h"
#include "shard/access.h"
#include "shard/members.h"
#include "shard/routes.h"

#include <stdlib.h>

#define IDLE_TICK_US 250000
#define BUSY_TICK_US 10000
#define TRIM_PERIOD_US 20000000

/* For headers and messages that a client has asked for and not read. */
#define MOST_UNREAD_BYTES (256 * MIB)

static gkv_status receive(void *self, const frame *f, slice *payload, uint64_t now_us, fault *err)
{
    peer *p = self;
    p->shard->now_us = now_us;
    if (p->dismissed)
        return GKV_OK;
    if (p->out.own_bytes > MOST_UNREAD_BYTES)
        return fault_protocol(err, "the client keeps asking and does not read the answers");
    return route_frame(p, f, payload, err);
}

static gkv_status next(void *self, frame *f, slice *payload, uint64_t now_us, fault *err)
{
    (void)now_us;
    peer *p = self;
    if (p->out.broken)
        return fault_set(err, GKV_E_MEMORY, "a server ran out of memory");
    if (outbox_next(&p->out, f, payload) && f->type == FRAME_RESULT)
        p->job->stats.wire_bytes_out += payload->len;
    return GKV_OK;
}

static void closed(void *self, const fault *why, uint64_t now_us)
{
    peer *p = self;
    p->shard->now_us = now_us;
    if (p->job)
        job_detach(p, why);
    outbox_clear(&p->out);
    p->shard->peer_count--;
    free(p);
}

bool shard_connect(shard *s, const visitor *client, endpoint *out)
{
    static const endpoint_ops ops = {.receive = receive, .next = next, .closed = closed};
    peer *p = calloc(1, sizeof *p);
    if (!p)
        return false;
    p->shard = s;
    p->out = (outbox){.tools = &s->tools, .wake = client->wake, .wake_arg = client->wake_arg};
    p->who = client->greeting->who;
    p->version = client->greeting->version;
    p->timeout_us = client->greeting->timeout_us;
    p->rights = *client->rights;
    p->local = client->local;
    text_copy(p->address, sizeof p->address, client->address);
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
    scratch_fini(&s->tools);
    free(s);
}

void shard_tick(shard *s, uint64_t now_us)
{
    s->now_us = now_us;
    LIST_EACH (job, j, &s->jobs, link) {
        roster_tick(&j->roster, now_us);
        pulls_expire(j);
    }
    if (now_us - s->trimmed_us >= TRIM_PERIOD_US) {
        s->trimmed_us = now_us;
        pool_trim(s->tools.pool);
    }
}

uint64_t shard_tick_period_us(const shard *s)
{
    return s->waiting_pulls ? BUSY_TICK_US : IDLE_TICK_US;
}

void shard_fail(shard *s, const fault *why)
{
    LIST_EACH (job, j, &s->jobs, link) {
        while (job_live_run(j)) /* another may have been waiting for it to end */
            job_fail(j, why);
        gathering_dismiss(&j->roster.gathering, why);
    }
}

size_t shard_peer_count(const shard *s)
{
    return s->peer_count;
}

pool *shard_pool(const shard *s)
{
    return s->tools.pool;
}
