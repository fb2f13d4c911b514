#include "replica/state.h"

#include "shard/carry.h"

#include <stdlib.h>

/* ---- What the shard is given ---- */

static replica *replica_of(mirror *m)
{
    return CONTAINER_OF(m, replica, mirror);
}

static bool leads(const replica *r)
{
    return r->standing.role == ROLE_PRIMARY;
}

static debt *summing(mirror *m)
{
    replica *r = replica_of(m);
    r->input.summed = true;
    if (!r->input.from || !r->input.lacks_values)
        return NULL;
    debt *d = debt_new(r->input.from);
    r->input.lacks_values = !d;
    return d;
}

static void agree_on_range(mirror *m, uint64_t key, uint64_t at, size_t *len)
{
    if (leads(replica_of(m)))
        log_range(replica_of(m), key, at, *len);
    else
        follow_range(replica_of(m), key, at, len);
}

static bool take_sum(mirror *m, void *values, size_t bytes)
{
    if (!leads(replica_of(m)))
        follow_sum(replica_of(m), values, bytes);
    return !leads(replica_of(m));
}

static void give_sum(mirror *m, const void *values, size_t bytes)
{
    log_sum(replica_of(m), values, bytes);
}

static budget *open_budget(void *arg, const char *job_name)
{
    (void)job_name;
    return &((replica *)arg)->budget;
}

static void close_budget(void *arg, budget *b)
{
    (void)arg, (void)b;
}

static void note_work(void *arg)
{
    if (leads(arg))
        replica_stir(arg);
}

/* ---- Its life ---- */

replica *replica_new(const replica_config *config, bool is_primary, uint64_t clock_origin_us)
{
    replica *r = calloc(1, sizeof *r);
    if (!r)
        return NULL;
    r->config = *config;
    r->standing.role = is_primary ? ROLE_PRIMARY : ROLE_FOLLOWING;
    r->log = is_primary ? *config->log : (logger){0};
    r->budget =
        (budget){.limit_bytes = UINT64_MAX, .label = "", .parent = config->budget, verdicts_judge};
    r->mirror = (mirror){summing, agree_on_range, take_sum, give_sum};
    list_init(&r->sessions);
    list_init(&r->eager);
    list_init(&r->changed);
    list_init(&r->disk_errands);

    shard_config own = config->shard;
    own.log = &r->log;
    own.budget_open = open_budget;
    own.budget_close = close_budget;
    own.budget_arg = r;
    own.mirror = &r->mirror;
    if (!(r->shard = shard_new(&own, clock_origin_us))) {
        free(r);
        return NULL;
    }
    r->pool = shard_pool(r->shard);
    shard_use_waker(r->shard, note_work, r);
    if (config->disk.send)
        shard_use_disk(r->shard, (disk){errands_take, r});
    return r;
}

static void hand_back_finished(replica *r)
{
    LIST_EACH (disk_errand, e, &r->disk_errands, link)
        if (e->done)
            errand_hand_back(r, e);
}

void replica_stop(replica *r, const fault *why, bool keeps)
{
    if (r->stopped)
        return;
    if (keeps && leads(r) && r->standing.backing < BACKING_WHOLE && !r->collecting) {
        shard_fail(r->shard, why);
        primary_settle(r);
    }
    r->stopped = true;
    r->log.level = keeps ? r->log.level : 0;
    shard_default(r->shard, why);
    files_end(r);
    hand_back_finished(r);
}

void replica_empty(replica *r, const fault *why)
{
    for (session *s; (s = LIST_HEAD_OF(&r->sessions, session, link));)
        session_close(s, why);
    while (shard_work(r->shard, r->now_us))
        continue;
}

/* A seed that was cut short may have left memory reserved. */
void replica_free(replica *r)
{
    if (!r)
        return;
    tether_clear(&r->tether);
    shard_free(r->shard);
    budget_release(&r->budget, r->budget.used_bytes);
    budget_repay(&r->budget, r->budget.borrowed_bytes);
    map_fini(&r->by_id);
    free(r);
}

shard *replica_shard(replica *r)
{
    return r->shard;
}

const replica_standing *replica_get_standing(const replica *r)
{
    return &r->standing;
}

/* ---- A primary's own events ---- */

static bool takes_events(replica *r, uint64_t now_us)
{
    if (!leads(r) || r->stopped)
        return false;
    replica_set_time(r, now_us);
    return !r->collecting;
}

void replica_tick(replica *r, uint64_t now_us)
{
    if (takes_events(r, now_us)) {
        shard_tick(r->shard, r->now_us);
        log_event(r, LOG_TICK, 0);
    }
    if (leads(r) && !r->stopped) {
        sessions_mind_absence(r);
        errands_mind_backup(r, now_us);
        primary_settle(r);
    }
    if (r->standing.role == ROLE_FOLLOWING && !r->stopped)
        follow_tick(r, now_us);
}

void replica_forgive(replica *r, uint64_t pause_us, uint64_t now_us)
{
    if (takes_events(r, now_us)) {
        shard_forgive(r->shard, pause_us, r->now_us);
        log_event(r, LOG_FORGIVE, pause_us);
    }
    LIST_EACH (session, s, &r->sessions, link)
        postpone(&s->absent_since_us, pause_us, r->now_us);
    postpone(&r->tether.excused_us, pause_us, r->now_us);
}

bool replica_work(replica *r, uint64_t now_us)
{
    if (!takes_events(r, now_us))
        return false;
    if (shard_has_work(r->shard)) {
        shard_work(r->shard, r->now_us);
        log_event(r, LOG_WORK, 0);
    }
    primary_settle(r);
    return shard_has_work(r->shard);
}

/* ---- The link between the copies ---- */

void tether_cut(replica *r, const fault *why)
{
    tether *t = &r->tether;
    if (!t->connected || t->ending.status != GKV_OK)
        return;
    t->ending = *why;
    t->wake(t->wake_arg);
}

void tether_send_urgent(replica *r, const frame *f, const writer *body)
{
    tether *t = &r->tether;
    slice copy;
    if (body->failed || !slice_copy(r->pool, body->data, body->len, &copy) ||
        !frame_queue_add(&t->urgent, r->pool, f, copy))
        tether_cut(r, &(fault){GKV_E_MEMORY, "out of memory"});
    if (t->connected)
        t->wake(t->wake_arg);
}

void tether_clear(tether *t)
{
    frame_queue_clear(&t->urgent);
    frame_queue_clear(&t->frames);
    frame_queue_clear(&t->sums);
    writer_fini(&t->text);
    writer_fini(&t->refusals);
    writer_fini(&t->disk_news);
    *t = (tether){0};
}

void carry_replica(carrier *c, replica *r)
{
    writer ends = {0};
    CARRY(c, r->now_us);
    CARRY(c, r->disk_number);
    CARRY_EACH (c, session, s, &r->sessions, link) {
        session like = {0};
        session_carry_visitor(c, s ? s : &like);
        if (!s && (c->failed |= !carrier_is_well(c) || !(s = session_new(r, &like))))
            break;
        session_carry_state(c, s);
        put_bytes(&ends, &s->shard_end, sizeof s->shard_end);
    }
    if (!(c->failed |= ends.failed) && carrier_is_well(c))
        carry_shard(c, r->shard, (const endpoint *)ends.data, ends.len / sizeof(endpoint));
    writer_fini(&ends);
}
