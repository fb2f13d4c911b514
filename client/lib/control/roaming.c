#include "client/lib/control/roaming.h"

#include "base/clock.h"
#include "base/text.h"
#include "base/thread.h"
#include "client/lib/control/connect.h"
#include "client/lib/control/locate.h"
#include "replica/lifeline.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define FIRST_PAUSE_US 2000
#define LONGEST_PAUSE_US 100000
#define LEAST_DIAL_US 1000000
#define WARNING_GAP_US 1000000

/* A server that has been replaced may not know it yet, and is not believed at once. */
#define MOST_DENIALS 3

typedef struct slot_route {
    struct roaming *roaming;
    uint32_t slot;
    lifeline *lifeline;
    pthread_t thread;

    /* Under the lock. */
    char server[SERVER_NAME_BYTES];
    bool has_thread;
    fault loss; /* GKV_OK while it has a connection */
    errand errand;
} slot_route;

typedef struct roaming {
    gkv *kv;
    pool *buffers;
    uint32_t slot_count;
    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t changed;
    bool is_over;
    slot_map map;
    uint64_t warned_us;
    slot_route routes[];
} roaming;

/* ---- Finding a slot ---- */

typedef struct search {
    slot_route *route;
    bool resumes;
    uint64_t deadline_us, warn_us;
    uint32_t turn, denials;
    uint64_t epoch; /* of the map that its turns go by */
    char server[SERVER_NAME_BYTES];
    dialled got;
} search;

static bool gives_up(void *arg)
{
    const search *s = arg;
    roaming *r = s->route->roaming;
    pthread_mutex_lock(&r->lock);
    bool is_over = r->is_over;
    pthread_mutex_unlock(&r->lock);
    return is_over || (!s->resumes && client_interrupted(r->kv));
}

/* Of three turns, one goes to the primary, one to the backup and one to each of the others in turn.
 * The one that has just been lost comes last. A newer map, whoever learnt it, starts them again. */
static void choose_server(search *s)
{
    roaming *r = s->route->roaming;
    pthread_mutex_lock(&r->lock);
    s->turn = s->epoch == r->map.epoch ? s->turn : 0;
    s->epoch = r->map.epoch;
    const map_slot *holders = &r->map.slots[s->route->slot];
    uint8_t other = (uint8_t)((s->turn / 3 + holders->primary.server + 1) % r->map.server_count);
    uint8_t backup = slot_has_backup(holders)                             ? holders->backup.server
                     : holders->wanted_primary != holders->primary.server ? holders->wanted_primary
                                                                          : other;
    bool was_lost =
        s->resumes && strcmp(r->map.servers[holders->primary.server].name, s->route->server) == 0;
    uint8_t order[] = {holders->primary.server, backup, other};
    text_copy(s->server, sizeof s->server, r->map.servers[order[(s->turn + was_lost) % 3]].name);
    pthread_mutex_unlock(&r->lock);
    s->turn++;
}

/* Fails if the job is gone. */
static gkv_status learn_map(search *s, fault *err)
{
    roaming *r = s->route->roaming;
    const welcome *answer = &s->got.answer;
    slot_map told = {0};
    if (answer->map_bytes)
        TRY(read_map(answer, &told, err));
    pthread_mutex_lock(&r->lock);
    bool is_same = told.birth == r->map.birth && told.slot_count == r->map.slot_count;
    if (is_same && told.epoch > r->map.epoch)
        r->map = told;
    pthread_mutex_unlock(&r->lock);
    if (!is_same && s->resumes && !answer->is_cut_off && *answer->name)
        return fault_set(err, GKV_E_NOT_FOUND, "its job has been dropped");
    return GKV_OK;
}

/* A takeover that waits only for etcd is a stall, and no loss. */
static void wait_for_etcd(search *s, uint64_t began_us)
{
    const gkv *kv = s->route->roaming->kv;
    uint64_t until_us = min_u64(clock_now_us() + 3 * kv->settings.timeout_us,
                                began_us + kv->settings.stall_timeout_us);
    s->deadline_us = max_u64(s->deadline_us, until_us);
}

/* GKV_E_BUSY if the search goes on. */
static gkv_status try_server(search *s, const hello *greeting, fault *err)
{
    gkv *kv = s->route->roaming->kv;
    address to;
    choose_server(s);
    TRY(address_parse(&to, s->server, err));
    dial_config how = {kv->security,
                       .once = true,
                       kv->settings.shared_memory == CHOICE_AUTO,
                       clock_now_us() + max_u64(kv->settings.timeout_us / 4, LEAST_DIAL_US),
                       gives_up,
                       s};
    gkv_status status = dial(&to, greeting, &how, &s->got, err);
    if (status == GKV_OK) {
        status = learn_map(s, err);
        if (status == GKV_OK && !s->got.answer.hangs_up && *s->got.answer.name)
            return GKV_OK;
        stream_close(&s->got.stream);
        if (status == GKV_OK)
            return fault_set(err, GKV_E_BUSY, "%s does not have it%s", s->server,
                             s->got.answer.is_cut_off ? ", and cannot reach etcd" : "");
    }
    bool goes_on = is_passing(status) || status == GKV_E_BUSY ||
                   (status == GKV_E_NOT_FOUND && ++s->denials < MOST_DENIALS);
    return goes_on ? GKV_E_BUSY : status;
}

static gkv_status find_slot(search *s, const errand *e, fault *err)
{
    roaming *r = s->route->roaming;
    const gkv *kv = r->kv;
    hello greeting = kv->greeting;
    greeting.errand = *e;
    uint64_t began_us = clock_now_us(), pause_us = FIRST_PAUSE_US;
    s->warn_us = began_us + min_u64(kv->settings.timeout_us, kv->settings.stall_warning_us);
    for (gkv_status status; (status = try_server(s, &greeting, err)) != GKV_OK;) {
        uint64_t now_us = clock_now_us();
        if (status != GKV_E_BUSY)
            return status;
        if (s->resumes && s->got.answer.is_cut_off)
            wait_for_etcd(s, began_us);
        if (gives_up(s))
            return fault_set(err, GKV_E_INTERRUPTED, "interrupted");
        if (now_us >= s->deadline_us)
            return fault_set(err, GKV_E_TIMEOUT, "no server has had it for %s: %s",
                             text_duration(now_us - began_us).text, err->message);
        if (now_us >= s->warn_us) {
            log_warn(&kv->log, "waiting %s for slot %u: %s", text_duration(now_us - began_us).text,
                     s->route->slot, err->message);
            s->warn_us = now_us + kv->settings.stall_warning_us;
        }
        s->got.answer.is_cut_off = false;
        pause_us = min_u64(pause_us + pause_us / 4, LONGEST_PAUSE_US);
        pthread_mutex_lock(&r->lock);
        if (s->turn % 3 == 0 && s->epoch == r->map.epoch)
            cond_wait_until(&r->changed, &r->lock, now_us + pause_us);
        pthread_mutex_unlock(&r->lock);
    }
    return GKV_OK;
}

/* With the loop held. Takes the stream. */
static gkv_status attach(search *s, fault *err)
{
    slot_route *route = s->route;
    roaming *r = route->roaming;
    gkv *kv = r->kv;
    conn *c = kv->conns[route->slot] =
        conn_new(kv->loop, s->got.stream, r->buffers, kv->settings.timeout_us);
    if (!c)
        return fault_no_memory(err);
    pthread_mutex_lock(&r->lock);
    memcpy(route->server, s->server, sizeof route->server);
    route->loss.status = GKV_OK;
    pthread_mutex_unlock(&r->lock);
    conn_attach(c, lifeline_attach(route->lifeline, conn_wake, c));
    return GKV_OK;
}

/* ---- After a loss ---- */

/* A server's slots all move at once, and one line will do for them. */
static void warn_of_move(const search *s, const char *from, const fault *loss, uint64_t began_us)
{
    roaming *r = s->route->roaming;
    uint64_t now_us = clock_now_us();
    pthread_mutex_lock(&r->lock);
    bool is_first = !r->warned_us || now_us - r->warned_us >= WARNING_GAP_US;
    r->warned_us = now_us;
    pthread_mutex_unlock(&r->lock);
    log_write(&r->kv->log, is_first ? GKV_LOG_WARN : GKV_LOG_INFO,
              "server %s has taken slot %u over from %s in %s, and nothing is lost: %s", s->server,
              s->route->slot, from, text_duration(now_us - began_us).text, loss->message);
}

/* With no backup, a slot is away only for as long as it takes to move. */
static void resume(slot_route *route, const slot_route *then, uint8_t replicas)
{
    gkv *kv = route->roaming->kv;
    uint64_t began_us = clock_now_us();
    search s = {route, true, began_us + (replicas > 1 ? 3 : 1) * kv->settings.timeout_us};
    fault why;
    gkv_status status = find_slot(&s, &then->errand, &why);
    driver_claim(&kv->driver);
    if (status == GKV_OK && gives_up(&s))
        stream_close(&s.got.stream);
    else if (status == GKV_OK && attach(&s, &why) == GKV_OK)
        warn_of_move(&s, then->server, &then->loss, began_us);
    else if (!gives_up(&s) && fault_set(&why, GKV_E_LOST, "server %s: %s; and %s", then->server,
                                        then->loss.message, why.message))
        lifeline_give_up(route->lifeline, &why, clock_now_us());
    driver_release(&kv->driver);
}

static void *route_main(void *arg)
{
    slot_route *route = arg;
    roaming *r = route->roaming;
    pthread_mutex_lock(&r->lock);
    while (!r->is_over) {
        if (route->loss.status == GKV_OK) {
            pthread_cond_wait(&r->changed, &r->lock);
            continue;
        }
        slot_route then = *route;
        uint8_t replicas = r->map.replicas;
        pthread_mutex_unlock(&r->lock);
        resume(route, &then, replicas);
        pthread_mutex_lock(&r->lock);
    }
    pthread_mutex_unlock(&r->lock);
    return NULL;
}

/* With the loop held. */
static void on_link_loss(void *arg, const fault *why, bool can_go_on)
{
    slot_route *route = arg;
    roaming *r = route->roaming;
    r->kv->conns[route->slot] = NULL;
    pthread_mutex_lock(&r->lock);
    r->is_over |= !can_go_on;
    route->loss = *why;
    lifeline_describe(route->lifeline, &route->errand);
    if (!r->is_over && !route->has_thread)
        route->has_thread =
            thread_start(&route->thread, "gradkv-slot", route_main, route, &(fault){0}) == GKV_OK;
    bool goes_on = !r->is_over && route->has_thread;
    pthread_cond_broadcast(&r->changed);
    pthread_mutex_unlock(&r->lock);
    if (!goes_on)
        lifeline_give_up(route->lifeline, why, clock_now_us());
}

/* ---- At first ---- */

/* With the loop held. Ranks must agree on their hosts, so a slot counts as on none of theirs. */
static gkv_status link_slot(search *s, fault *err)
{
    slot_route *route = s->route;
    gkv *kv = route->roaming->kv;
    char label[32];
    snprintf(label, sizeof label, "slot %u", route->slot);
    const stream *found = &s->got.stream;
    link_config config = {label,
                          TO_SLOT,
                          .wake = lifeline_wake,
                          route->lifeline,
                          .within_host = found->within_host,
                          .is_mapped = true};
    endpoint end;
    gkv_status status = prepare_link(kv, err);
    if (status == GKV_OK && !add_link(kv, &config, NULL, found->shared ? "shared memory" : "TCP",
                                      found->shared ? "" : s->got.answer.declined, &end))
        status = fault_no_memory(err);
    if (status != GKV_OK) {
        stream_close(&s->got.stream);
        return status;
    }
    lifeline_serve(route->lifeline, end);
    return attach(s, err);
}

static gkv_status connect_slot(roaming *r, uint32_t index, uint64_t deadline_us, address *own,
                               fault *err)
{
    gkv *kv = r->kv;
    slot_route *route = &r->routes[index];
    errand *e = &route->errand;
    *route = (slot_route){r, index, .errand = errand_about(kv, ERRAND_SLOT)};
    e->birth = kv->servers_id;
    e->slot = index;
    e->is_new = true;
    if (getentropy(&e->id, sizeof e->id) != 0)
        return fault_errno(err, "cannot get random numbers");
    if (!(route->lifeline = lifeline_new(r->buffers, on_link_loss, route)))
        return fault_no_memory(err);
    search s = {route, false, deadline_us};
    if (find_slot(&s, e, err) != GKV_OK) {
        TRY(client_health(kv, err));
        return fault_prefix(err, "slot %u of job '%s'", index, e->job);
    }
    if (index == 0)
        *own = s.got.own;
    driver_claim(&kv->driver);
    gkv_status status = link_slot(&s, err);
    driver_release(&kv->driver);
    return status;
}

gkv_status connect_slots(gkv *kv, const welcome *answer, uint64_t deadline_us, address *own,
                         fault *err)
{
    slot_map told;
    TRY(read_map(answer, &told, err));
    roaming *r = calloc(1, sizeof *r + told.slot_count * sizeof *r->routes);
    pool *buffers = r ? pool_new() : NULL;
    if (!buffers) {
        free(r);
        return fault_no_memory(err);
    }
    *r = (roaming){kv, buffers, told.slot_count, .map = told};
    pthread_mutex_init(&r->lock, NULL);
    cond_init_monotonic(&r->changed);
    driver_claim(&kv->driver);
    kv->roaming = r;
    driver_release(&kv->driver);
    kv->servers_id = told.birth;
    kv->in_cluster = true;
    if (kv->settings.makes_map && kv->settings.replicas > told.replicas)
        return fault_set(err, GKV_E_MISMATCH,
                         "job '%s' was made with replicas=1: " REMAKE_ADVICE "replicas=2",
                         kv->settings.job);
    if (told.replicas > 1 && kv->settings.timeout_us < 2 * answer->peer_timeout_us)
        log_warn(&kv->log,
                 "timeout=%s is less than twice the servers' --peer-timeout of %s, so a server "
                 "that falls silent may end the run before its backups take over",
                 text_duration(kv->settings.timeout_us).text,
                 text_duration(answer->peer_timeout_us).text);
    for (uint32_t i = 0; i < told.slot_count; i++)
        TRY(connect_slot(r, i, deadline_us, own, err));
    log_info(&kv->log, "job '%s' has %u slots on %u servers, with replicas=%u", kv->settings.job,
             told.slot_count, told.server_count, told.replicas);
    return GKV_OK;
}

uint32_t roaming_first_servers(const gkv *kv)
{
    pthread_mutex_lock(&kv->roaming->lock);
    uint32_t count = kv->roaming->map.first_servers;
    pthread_mutex_unlock(&kv->roaming->lock);
    return count;
}

address_text roaming_server(const gkv *kv, uint32_t slot)
{
    roaming *r = kv->roaming;
    address_text name;
    pthread_mutex_lock(&r->lock);
    text_copy(name.text, sizeof name.text, slot < r->slot_count ? r->routes[slot].server : "");
    pthread_mutex_unlock(&r->lock);
    return name;
}

gkv_status roaming_first_slot(const gkv *kv, address *server, uint64_t *birth, fault *err)
{
    roaming *r = kv->roaming;
    pthread_mutex_lock(&r->lock);
    *birth = r->map.birth;
    gkv_status status = address_parse(server, r->routes[0].server, err);
    pthread_mutex_unlock(&r->lock);
    return status;
}

/* ---- Ending ---- */

void roaming_cut(gkv *kv)
{
    roaming *r = kv->roaming;
    if (!r)
        return;
    pthread_mutex_lock(&r->lock);
    r->is_over = true;
    pthread_cond_broadcast(&r->changed);
    pthread_mutex_unlock(&r->lock);
}

void roaming_stop(gkv *kv)
{
    roaming *r = kv->roaming;
    roaming_cut(kv);
    for (uint32_t i = 0; r && i < r->slot_count; i++)
        if (r->routes[i].has_thread)
            pthread_join(r->routes[i].thread, NULL);
}

void roaming_free(gkv *kv)
{
    roaming *r = kv->roaming;
    if (!r)
        return;
    kv->roaming = NULL;
    for (uint32_t i = 0; i < r->slot_count; i++)
        lifeline_free(r->routes[i].lifeline);
    pool_free(r->buffers);
    pthread_cond_destroy(&r->changed);
    pthread_mutex_destroy(&r->lock);
    free(r);
}
