/* Opening and closing, and what a connection tells of itself. */
#include "base/clock.h"
#include "base/text.h"
#include "client/lib/client.h"
#include "client/lib/control/connect.h"
#include "client/lib/control/join.h"
#include "client/lib/control/leave.h"
#include "client/lib/control/observe.h"
#include "client/lib/publish/aside.h"
#include "roster/run.h"
#include "store/store.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* For the others to read why this rank goes. */
#define FAREWELL_US 500000

static void introduce(gkv *kv)
{
    char host_name[PEER_TEXT_BYTES / 2] = "", name[PEER_TEXT_BYTES];
    gethostname(host_name, sizeof host_name - 1);
    snprintf(name, sizeof name, "%s, pid %d", host_name, (int)kv->pid);
    identity *who = &kv->greeting.who;
    text_escape(who->host, sizeof who->host, host_name);
    text_escape(who->name, sizeof who->name, kv->settings.name ? kv->settings.name : name);
    who->pid = (uint32_t)kv->pid;
    kv->greeting.version = WIRE_VERSION;
    kv->greeting.timeout_us = kv->settings.timeout_us;
}

static void trace_links(const gkv *kv)
{
    tracer_add_group(kv->tracer, kv->group, kv->group_size);
    for (const link_note *n = kv->links; n < kv->links + worker_link_count(kv->worker); n++)
        if (link_is_shown(n))
            tracer_add_link(kv->tracer, n->label, n->transport, n->why);
}

gkv_status client_configure(gkv *kv, const char *options, fault *err)
{
    const settings *s = &kv->settings;
    kv->pid = getpid();
    TRY(settings_init(&kv->settings, options, err));
    kv->log = (logger){s->log, kv->hooks.log, kv->hooks.arg, "gradkv"};
    introduce(kv);
    return tls_context_new(&kv->security,
                           &(tls_files){s->key_file, s->tls_ca, s->tls_cert, s->tls_key}, err);
}

static gkv_status open_client(gkv *kv, const char *options, fault *err)
{
    const settings *s = &kv->settings;
    TRY(client_configure(kv, options, err));
    settings_warn(s, &kv->log);
    TRY(client_start(kv, err));
    TRY(is_observer(kv) ? watch_job(kv, err) : join_run(kv, err));
    if (s->trace) {
        driver_claim(&kv->driver);
        gkv_status status = tracer_new(&kv->tracer, s->trace, kv->rank, kv->size, err);
        if (status == GKV_OK)
            trace_links(kv);
        driver_release(&kv->driver);
        TRY(status);
    }
    if (!is_observer(kv))
        log_info(&kv->log, "rank %d of %d%s%s in job '%s': %s mode, %u shards, %s kernels, %s",
                 kv->rank, kv->size, s->launcher ? " from " : "", s->launcher ? s->launcher : "",
                 s->job, mode_name(s->mode), shard_count(kv), kernels_best()->name,
                 tls_context_describe(kv->security));
    return GKV_OK;
}

gkv_status client_branch(gkv *kv, gkv *parent, const char *servers, const char *job,
                         uint64_t patience_us, fault *err)
{
    kv->parent = parent;
    kv->hooks = parent->hooks;
    kv->log = parent->log;
    kv->pid = parent->pid;
    kv->rank = -1;
    kv->greeting = parent->greeting;
    kv->security = parent->security ? tls_context_ref(parent->security) : NULL;
    TRY(settings_for_observer(&kv->settings, &parent->settings, servers, job, err));
    kv->settings.connect_timeout_us = patience_us;
    TRY(client_start(kv, err));
    return connect_servers(kv, &(address){0}, err);
}

static bool sockets_closed(gkv *kv)
{
    return list_empty(&kv->loop->conns);
}

/* Tells the others of a failure, if they do not know yet, and frees the connection. */
static void dispose(gkv *kv, const fault *why)
{
    fault ignored;
    if (why && kv->driver.started) {
        client_fail(kv, why, 0);
        client_run_until(kv, sockets_closed, clock_now_us() + FAREWELL_US, &ignored);
        driver_claim(&kv->driver);
        /* Ranks that have called this one, but are not yet in its run, have not heard. */
        conns_close(kv->loop, &kv->failure, kv->leaving ? CONN_QUIET : 0);
        driver_release(&kv->driver);
    }
    client_free(kv);
}

gkv_status gkv_open_with(gkv **kv, const char *options, const gkv_hooks *hooks)
{
    fault *err = thread_fault();
    if (!kv)
        return fault_set(err, GKV_E_INVALID, "gkv_open needs somewhere to put the connection");
    *kv = NULL;
    if (driver_current())
        return fault_set(err, GKV_E_INVALID, "a callback cannot make a call that blocks");
    gkv *opened = calloc(1, sizeof *opened);
    if (!opened)
        return fault_no_memory(err);
    if (hooks)
        memcpy(&opened->hooks, hooks, min_u64(hooks->size, sizeof *hooks));
    opened->rank = -1;
    fault why;
    if (open_client(opened, options, &why) == GKV_OK) {
        opened->reconnection.allowed = is_observer(opened) && opened->settings.reconnect;
        *kv = opened;
        return GKV_OK;
    }
    dispose(opened, &why);
    *err = why;
    return why.status;
}

gkv_status gkv_open(gkv **kv, const char *options)
{
    return gkv_open_with(kv, options, NULL);
}

gkv_status gkv_close(gkv *kv)
{
    if (!kv)
        return GKV_OK;
    /* The child of a fork has no background thread, and shares the kernel's side of the loop. */
    if (kv->pid != getpid()) {
        conns_close_descriptors(kv->loop);
        asides_close_descriptors(kv);
        if (kv->acceptor)
            acceptor_close_descriptors(kv->acceptor);
        if (kv->store)
            close(store_descriptor(kv->store));
        return GKV_OK;
    }
    TRY(client_check_blocking(kv, thread_fault()));
    asides_free(kv);
    fault why;
    bool cut_off = reconnection_is_due(kv); /* and its requests have told of that */
    gkv_status status = leave_run(kv, &why);
    dispose(kv, status == GKV_OK ? NULL : &why);
    if (cut_off)
        return GKV_OK;
    if (status != GKV_OK)
        *thread_fault() = why;
    return status;
}

gkv_status gkv_health(gkv *kv)
{
    TRY(client_check(kv, thread_fault()));
    return reconnection_health(kv, thread_fault());
}

static gkv_status give_up(gkv *kv, const char *deed, const char *why, uint32_t flags)
{
    fault *err = thread_fault(), reason;
    TRY(kv && driver_current() == &kv->driver ? GKV_OK : client_check_blocking(kv, err));
    fault_format(&reason, GKV_E_ABORTED, "%s %s: %s",
                 name_rank((uint32_t)kv->rank, &kv->greeting.who).text, deed,
                 why ? why : "no reason given");
    kv->reconnection.allowed = false;
    client_fail(kv, &reason, flags);
    return GKV_OK;
}

gkv_status gkv_abort(gkv *kv, const char *why)
{
    return give_up(kv, "aborted the run", why, FLAG_EVERYONE);
}

gkv_status gkv_abandon(gkv *kv, const char *why)
{
    return give_up(kv, "gave up", why, 0);
}

int gkv_rank(const gkv *kv)
{
    return kv->rank;
}

int gkv_size(const gkv *kv)
{
    return kv->size;
}

const char *gkv_mode(const gkv *kv)
{
    return mode_name(kv->settings.mode);
}

const char *gkv_job(const gkv *kv)
{
    return kv->settings.job ? kv->settings.job : "";
}

bool gkv_resumed(const gkv *kv)
{
    return kv->resumed;
}

bool gkv_joined_late(const gkv *kv)
{
    return kv->joined_late;
}

uint64_t gkv_bytes_sent(const gkv *kv)
{
    return kv->loop->bytes_out + kv->asides.bytes_out;
}

uint64_t gkv_bytes_received(const gkv *kv)
{
    return kv->loop->bytes_in + kv->asides.bytes_in;
}
