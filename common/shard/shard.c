/* The shard's door: which frame goes to which handler, who may send it, and what a failure costs.
 */
#include "base/text.h"
#include "shard/table.h"

#include <stdlib.h>

#define IDLE_TICK_US 250000
#define BUSY_TICK_US 10000
#define TRIM_PERIOD_US 20000000

/* For headers and messages that a client has asked for and not read. */
#define MOST_UNREAD_BYTES (256 * MIB)

typedef enum sender {
    FROM_ANYONE,
    FROM_READER, /* anyone in a job */
    FROM_WRITER, /* a member, or an observer that may write, between runs */
    FROM_MEMBER, /* of the live run, and not excused from it */
    FROM_ADMIN,
    FROM_RESTORER, /* a member, or an observer with a job of its own */
} sender;

/* A frame that breaks the protocol always costs its connection. Otherwise: */
typedef enum penalty {
    REFUSE,   /* the request */
    DISMISS,  /* the client */
    FAIL_RUN, /* since a contribution would be lost */
} penalty;

typedef enum effect { LEAVES_DATA, ALTERS } effect;

typedef struct route {
    gkv_status (*handle)(message *m, fault *err);
    sender from;
    penalty on_failure;
    effect on_job;
} route;

static const route routes[FRAME_TYPE_LIMIT] = {
    [FRAME_FAIL] = {handle_fail, FROM_ANYONE},
    [FRAME_DECLARE] = {handle_declare, FROM_WRITER},
    [FRAME_CREATE] = {handle_create, FROM_WRITER},
    [FRAME_COMMIT] = {handle_commit, FROM_READER},
    [FRAME_DELETE] = {handle_delete, FROM_WRITER, REFUSE, ALTERS},
    [FRAME_CONFIGURE] = {handle_configure, FROM_WRITER, FAIL_RUN, ALTERS},
    [FRAME_SET] = {handle_set, FROM_WRITER, REFUSE, ALTERS},
    [FRAME_OPEN] = {handle_open, FROM_MEMBER, FAIL_RUN},
    [FRAME_PUSH] = {handle_push, FROM_MEMBER, FAIL_RUN, ALTERS},
    [FRAME_PULL] = {handle_pull, FROM_READER},
    [FRAME_PUSH_ROWS] = {handle_push, FROM_MEMBER, FAIL_RUN, ALTERS},
    [FRAME_PULL_ROWS] = {handle_rows, FROM_READER},
    [FRAME_SET_ROWS] = {handle_rows, FROM_WRITER, REFUSE, ALTERS},
    [FRAME_DELETE_ROWS] = {handle_rows, FROM_WRITER, REFUSE, ALTERS},
    [FRAME_SCAN] = {handle_scan, FROM_READER},
    [FRAME_JOIN] = {handle_join, FROM_ANYONE, DISMISS},
    [FRAME_ENTER] = {handle_enter, FROM_ANYONE},
    [FRAME_DRAIN] = {handle_drain, FROM_MEMBER},
    [FRAME_LEAVE] = {handle_leave, FROM_MEMBER},
    [FRAME_ESTABLISH] = {handle_establish, FROM_READER},
    [FRAME_MEND] = {handle_mend, FROM_WRITER},
    [FRAME_WHY] = {handle_why, FROM_READER},
    [FRAME_LIST] = {handle_list, FROM_READER},
    [FRAME_SUMMARIZE] = {handle_summarize, FROM_READER},
    [FRAME_JOBS] = {handle_jobs, FROM_ANYONE},
    [FRAME_DROP] = {handle_drop, FROM_ADMIN},
    [FRAME_EVICT] = {handle_evict, FROM_ADMIN},
    [FRAME_CUT] = {handle_cut, FROM_WRITER},
    [FRAME_AWAIT] = {handle_await, FROM_READER},
    [FRAME_CATALOG] = {handle_catalog, FROM_READER},
    [FRAME_VERIFY] = {handle_verify, FROM_READER},
    [FRAME_LOAD] = {handle_load, FROM_RESTORER},
    [FRAME_INSTALL] = {handle_install, FROM_RESTORER},
    [FRAME_PRUNE] = {handle_prune, FROM_WRITER},
};

static sender sender_of(const frame *f)
{
    /* A set has been allowed or refused with its first frame. */
    bool sets = f->type == FRAME_SET || f->type == FRAME_SET_ROWS || f->type == FRAME_DELETE_ROWS;
    bool reads =
        (f->type == FRAME_DECLARE && f->flags & FLAG_LOOKUP) || (sets && !(f->flags & FLAG_FIRST));
    return reads ? FROM_READER : routes[f->type].from;
}

static gkv_status check_sender(const peer *p, const frame *f, fault *err)
{
    sender needed = sender_of(f);
    if (needed != FROM_ANYONE && !p->job)
        return fault_protocol(err, "a frame of type %u before entering a job", f->type);
    if (needed == FROM_RESTORER)
        needed = p->job->is_view ? FROM_READER : FROM_MEMBER;
    if (needed == FROM_MEMBER && (!p->run || p->run->members[p->rank].state != MEMBER_ACTIVE))
        return fault_protocol(err, "a frame of type %u from outside the run", f->type);
    if (needed == FROM_ADMIN && p->rights.role < GRANT_ADMIN)
        return fault_set(err, GKV_E_DENIED, "credential '%s' is not an admin's", p->rights.name);
    if (needed != FROM_WRITER || p->run)
        return GKV_OK;
    if (p->job->is_view)
        return fault_set(err, GKV_E_UNSUPPORTED, "a checkpoint cannot be written to");
    if (p->rights.role < GRANT_WRITE)
        return fault_set(err, GKV_E_DENIED, "credential '%s' may only read", p->rights.name);
    if (job_live_run(p->job))
        return fault_set(err, GKV_E_BUSY,
                         "job '%s' has a live run, and an observer may write only between runs",
                         p->job->name);
    return GKV_OK;
}

/* Keeps what recovery needs to know. A run that fails before it has changed any key, as when its
 * ranks declare the wrong model, gives no cause for a rollback. */
static void note_effect(const peer *p, const frame *f)
{
    job *j = p->job;
    if (routes[f->type].on_job == LEAVES_DATA ||
        ((f->type == FRAME_SET || f->type == FRAME_PUSH) && !(f->flags & FLAG_FIRST)))
        return;
    const part *target = map_get(&j->parts, f->key);
    if (!target || (target->state != PART_READY && p->run && !is_state_key(target->name)))
        return;
    if (!target->collective.kind || codec_feeds_back(target->spec.pull_codec))
        j->restored = (generation){0};
    if (!target->collective.kind && !is_state_key(target->name)) {
        j->touched = true;
        j->clean &= !p->run;
    }
}

static void penalize(peer *p, const frame *f, const fault *why)
{
    penalty cost = routes[f->type].on_failure;
    if (p->job)
        p->job->stats.refused_requests++;
    if (cost == DISMISS && !p->run)
        peer_dismiss(p, why);
    else if (cost == FAIL_RUN && p->run)
        job_fail(p->job, why);
    else
        peer_refuse(p, f, why);
}

static gkv_status receive(void *self, const frame *f, slice *payload, uint64_t now_us, fault *err)
{
    peer *p = self;
    p->shard->now_us = now_us;
    if (p->dismissed)
        return GKV_OK;
    if (!routes[f->type].handle)
        return fault_protocol(err, "a frame of type %u, which is not for a server", f->type);
    if (p->out.own_bytes > MOST_UNREAD_BYTES)
        return fault_protocol(err, "the client keeps asking and does not read the answers");
    if (f->flags & FLAG_RECEIPT)
        outbox_add(&p->out, &(frame){FRAME_RECEIPT}, NULL);

    message m = {p, p->job, f, payload, reader_of(payload->data, payload->len)};
    gkv_status status = check_sender(p, f, err);
    if (status == GKV_OK) {
        note_effect(p, f);
        status = routes[f->type].handle(&m, err);
    }
    if (status == GKV_OK || status == GKV_E_PROTOCOL)
        return status;
    penalize(p, f, err);
    return GKV_OK;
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
    LIST_EACH (job, j, &s->jobs, link)
        job_tick(j);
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
        gathering_dismiss(&j->gathering, why);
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
