#include "client/lib/control/reconnect.h"

#include "base/thread.h"
#include "client/lib/control/observe.h"

static _Thread_local open_call *innermost;

void reconnection_init(reconnection *r)
{
    pthread_mutex_init(&r->lock, NULL);
    cond_init_monotonic(&r->changed);
}

void reconnection_fini(reconnection *r)
{
    pthread_cond_destroy(&r->changed);
    pthread_mutex_destroy(&r->lock);
}

/* ---- One attempt, which has the connection to itself ---- */

/* A failed worker ends its requests without waiting for anything. */
static void claim_when_idle(gkv *kv)
{
    for (;;) {
        driver_claim(&kv->driver);
        driver_release(&kv->driver); /* which takes in what has been submitted */
        driver_claim(&kv->driver);
        if (client_is_idle(kv))
            break;
        driver_release(&kv->driver);
    }
    conns_free(kv->loop, &kv->failure);
}

/* The old worker is kept for now, so that a connection has all its shards whatever happens. */
static gkv_status take_new_worker(gkv *kv, bool is_opening, fault *err)
{
    claim_when_idle(kv);
    bool is_allowed = is_opening || kv->reconnection.allowed;
    worker *fresh = is_allowed ? client_new_worker(kv) : NULL;
    if (fresh) {
        kv->worker = fresh;
        kv->failed = false;
        gate_init(&kv->gate);
    }
    driver_release(&kv->driver);
    if (fresh)
        return GKV_OK;
    return is_allowed ? fault_no_memory(err) : fault_set(err, GKV_E_ABORTED, "it was aborted");
}

gkv_status discard_links(gkv *kv, fault *err)
{
    worker *old = kv->worker;
    client_fail(kv, &(fault){GKV_E_LOST, "it goes to other servers"}, CONN_QUIET);
    TRY(take_new_worker(kv, true, err));
    worker_free(old);
    return GKV_OK;
}

static void go_back_to(gkv *kv, worker *old, const fault *why)
{
    /* It is the viewed checkpoint that is gone, which must not pass for a key that it lacks. */
    gkv_status status = why->status == GKV_E_NOT_FOUND ? GKV_E_DATA : why->status;
    fault both;
    fault_format(&both, is_passing(status) ? GKV_E_LOST : status, "%s; and cannot reconnect: %s",
                 kv->reconnection.loss.message, why->message);
    client_fail(kv, why, 0);
    claim_when_idle(kv);
    if (kv->worker != old)
        worker_free(kv->worker);
    kv->worker = old;
    kv->failure = both;
    worker_restate_failure(old, &both);
    driver_release(&kv->driver);
}

static bool reconnect(gkv *kv)
{
    worker *old = kv->worker;
    fault why;
    if (take_new_worker(kv, false, &why) != GKV_OK || watch_job_again(kv, &why) != GKV_OK) {
        go_back_to(kv, old, &why);
        return false;
    }
    worker_free(old);
    kv->reconnection.count++;
    log_info(&kv->log, "reconnected, having %s", kv->reconnection.loss.message);
    return true;
}

/* ---- Calls ---- */

/* What is left of a replacement must not go into a job that may have lost the rest. */
bool reconnection_is_due(const gkv *kv)
{
    if (!kv->failed || !kv->reconnection.allowed || kv->replacing)
        return false;
    return kv->reconnection.loss.status != GKV_OK || is_passing(kv->failure.status);
}

/* With the lock held. The other calls end soon, since all that they ask for fails. */
static void reconnect_alone(gkv *kv)
{
    reconnection *r = &kv->reconnection;
    r->under_way = true;
    if (r->loss.status == GKV_OK)
        r->loss = kv->failure;
    while (r->calls > 0)
        pthread_cond_wait(&r->changed, &r->lock);
    pthread_mutex_unlock(&r->lock);
    bool mended = reconnect(kv);
    pthread_mutex_lock(&r->lock);
    if (mended)
        r->loss.status = GKV_OK;
    r->under_way = false;
    pthread_cond_broadcast(&r->changed);
}

static bool is_within_call(const gkv *kv)
{
    for (const open_call *c = innermost; c; c = c->outer)
        if (c->kv == kv)
            return true;
    return driver_current() == &kv->driver; /* a callback, which keeps the worker where it is */
}

void open_call_begin(open_call *c, gkv *kv)
{
    *c = (open_call){0};
    if (!kv || !is_observer(kv) || client_check(kv, &(fault){0}) != GKV_OK || is_within_call(kv))
        return;
    *c = (open_call){kv, innermost};
    innermost = c;
    reconnection *r = &kv->reconnection;
    pthread_mutex_lock(&r->lock);
    if (!r->under_way && !driver_current() && reconnection_is_due(kv))
        reconnect_alone(kv);
    while (r->under_way)
        pthread_cond_wait(&r->changed, &r->lock);
    r->calls++;
    pthread_mutex_unlock(&r->lock);
}

void open_call_end(open_call *c)
{
    if (!c->kv)
        return;
    innermost = c->outer;
    reconnection *r = &c->kv->reconnection;
    pthread_mutex_lock(&r->lock);
    if (--r->calls == 0 && r->under_way)
        pthread_cond_broadcast(&r->changed);
    pthread_mutex_unlock(&r->lock);
}

gkv_status reconnection_health(gkv *kv, fault *err)
{
    reconnection *r = &kv->reconnection;
    pthread_mutex_lock(&r->lock);
    gkv_status status = r->under_way ? (*err = r->loss).status : client_health(kv, err);
    pthread_mutex_unlock(&r->lock);
    return status;
}
