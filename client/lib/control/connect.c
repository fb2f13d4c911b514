#include "client/lib/control/connect.h"

#include "base/clock.h"
#include "base/hash.h"
#include "base/text.h"
#include "client/lib/control/locate.h"
#include "client/lib/control/roaming.h"

#include <stdio.h>
#include <stdlib.h>

#define FIRST_WARNING_US 10000000
#define RETRY_US 100000

static bool give_up(void *arg)
{
    attempt *a = arg;
    uint64_t now_us = clock_now_us();
    if (now_us >= a->warn_us) {
        const char *why = a->last_try->message;
        log_warn(&a->kv->log, "waiting %s for %s%s%s%s", text_duration(now_us - a->began_us).text,
                 a->label, *why ? ": " : "", why, a->hint ? a->hint : "");
        a->warn_us = now_us + a->kv->settings.stall_warning_us;
    }
    return a->kv->failed || client_interrupted(a->kv) ||
           (a->scouting && scout(a->scouting, a->began_us));
}

gkv_status prepare_link(gkv *kv, fault *err)
{
    TRY(client_health(kv, err));
    uint32_t count = worker_link_count(kv->worker);
    conn **conns = realloc(kv->conns, (count + 1) * sizeof(conn *));
    kv->conns = conns ? conns : kv->conns;
    link_note *notes = realloc(kv->links, (count + 1) * sizeof *notes);
    kv->links = notes ? notes : kv->links;
    return conns && notes ? GKV_OK : fault_no_memory(err);
}

bool add_link(gkv *kv, const link_config *config, conn *c, const char *transport, const char *why,
              endpoint *out)
{
    uint32_t index = worker_link_count(kv->worker);
    if (!worker_add_link(kv->worker, config, out))
        return false;
    kv->conns[index] = c;
    kv->links[index] = (link_note){config->role, config->machine, out->far_name, transport};
    text_copy(kv->links[index].why, sizeof kv->links[index].why, why);
    return true;
}

gkv_status link_by_pointer(gkv *kv, link_config config, local_link *carrier, endpoint *out,
                           fault *err)
{
    TRY(prepare_link(kv, err));
    config.label = "this rank";
    config.traits = LINK_IN_PROCESS;
    config.wake = local_link_wake;
    config.wake_arg = carrier;
    config.machine = kv->machine;
    return add_link(kv, &config, NULL, NULL, "", out) ? GKV_OK : fault_no_memory(err);
}

gkv_status link_by_stream(gkv *kv, stream s, link_config config, const char *why, fault *err)
{
    if (prepare_link(kv, err) != GKV_OK) {
        stream_close(&s);
        return err->status;
    }
    conn *c = conn_new(kv->loop, s, worker_pool(kv->worker), kv->settings.timeout_us);
    endpoint end;
    config.wake = conn_wake;
    config.wake_arg = c;
    config.within_host = s.within_host;
    const char *transport = s.shared                    ? "shared memory"
                            : config.role == TO_SIBLING ? "a Unix socket"
                                                        : "TCP";
    if (c && add_link(kv, &config, c, transport, s.shared ? "" : why, &end)) {
        conn_attach(c, end);
        if (config.role != TO_NEXT_LANE)
            log_info(&kv->log, "%s is reached %s %s%s%s", config.label,
                     s.shared ? "through" : "over", transport, s.shared ? "" : ": ",
                     s.shared ? "" : why);
        return GKV_OK;
    }
    fault_format(err, GKV_E_MEMORY, "out of memory");
    if (c)
        conn_close(c, err, CONN_QUIET);
    return err->status;
}

gkv_status link_to(attempt *a, const address *to, uint32_t lane, dial_config how, welcome *answer,
                   fault *err)
{
    gkv *kv = a->kv;
    hello greeting = kv->greeting;
    greeting.lane = lane;
    if (a->errand)
        greeting.errand = *a->errand;
    a->began_us = clock_now_us();
    a->warn_us = a->began_us + min_u64(FIRST_WARNING_US, kv->settings.stall_warning_us);
    a->last_try = err;
    *err->message = '\0';
    how.security = kv->security;
    how.give_up = give_up;
    how.arg = a;
    how.shares_memory = kv->settings.shared_memory == CHOICE_AUTO;
    if (!how.deadline_us)
        how.deadline_us = a->began_us + max_u64(kv->settings.timeout_us, FIRST_WARNING_US);
    dialled got;
    gkv_status status = dial(to, &greeting, &how, &got, err);
    if (status != GKV_OK) {
        TRY(client_health(kv, err));
        if (a->hint && status == GKV_E_TIMEOUT)
            text_append(err->message, sizeof err->message, "%s", a->hint);
        return status;
    }
    *answer = got.answer;
    a->own = got.own;
    if (answer->hangs_up) {
        stream_close(&got.stream);
        return GKV_OK;
    }
    link_config config = {a->label, lane == 0 ? a->role : TO_NEXT_LANE, .rank = a->rank,
                          answer->machine};
    driver_claim(&kv->driver);
    status = link_by_stream(kv, got.stream, config, answer->declined, err);
    driver_release(&kv->driver);
    return status;
}

static attempt attempt_for(gkv *kv, uint32_t index)
{
    attempt a = {kv, .role = TO_SLOT};
    snprintf(a.label, sizeof a.label, "server %s",
             address_format(&kv->settings.addresses[index]).text);
    return a;
}

static gkv_status link_first_lane(attempt *a, uint32_t index, uint64_t deadline_us, welcome *answer,
                                  fault *err)
{
    dial_config how = {.deadline_us = deadline_us, .once = a->kv->parent != NULL};
    return link_to(a, &a->kv->settings.addresses[index], 0, how, answer, err);
}

/* The first hello asks for the job's map, so a job that has none costs nothing. That leaves either
 * a link to the first server, or an answer that hangs up. */
static gkv_status ask_first_server(gkv *kv, uint64_t deadline_us, welcome *answer, address *own,
                                   fault *err)
{
    const settings *s = &kv->settings;
    errand locate = errand_about(kv, ERRAND_LOCATE);
    scouting others = {kv, answer};
    attempt a = attempt_for(kv, 0);
    a.errand = s->job && !s->temporary ? &locate : NULL;
    a.scouting = a.errand ? &others : NULL;
    gkv_status status = link_first_lane(&a, 0, deadline_us, answer, err);
    *own = a.own;
    if (a.scouting && is_passing(status))
        scout(&others, 0);
    return others.has_found ? GKV_OK : status;
}

/* A daemon of a cluster refuses while it stops, and until it has read the maps. */
static gkv_status find_job(gkv *kv, uint64_t deadline_us, welcome *answer, address *own, fault *err)
{
    for (int tries = 0;; tries++) {
        gkv_status status = ask_first_server(kv, deadline_us, answer, own, err);
        if (status != GKV_E_LOST || kv->parent || kv->failed || clock_now_us() >= deadline_us)
            return status;
        if (tries == 10)
            log_warn(&kv->log, "waiting: %s", err->message);
        TRY(client_pause(kv, min_u64(deadline_us, clock_now_us() + RETRY_US), err));
    }
}

/* `first` has the answer of its first lane, if that is linked already. */
static gkv_status connect_server(gkv *kv, uint32_t index, uint64_t deadline_us, welcome *first,
                                 uint64_t *ids, fault *err)
{
    const address *to = &kv->settings.addresses[index];
    attempt a = attempt_for(kv, index);
    if (first->hangs_up)
        TRY(link_first_lane(&a, index, deadline_us, first, err));
    kv->in_cluster |= *first->name != '\0';
    ids[index] = first->server_id;
    for (uint32_t i = 0; i < index; i++)
        if (ids[i] == first->server_id)
            return fault_set(err, GKV_E_INVALID, "servers: %s and %s are the same server",
                             server_of(kv, i).text, address_format(to).text);

    for (uint32_t lane = 1; lane < first->lanes; lane++) {
        welcome other;
        TRY(link_to(&a, to, lane, (dial_config){.once = true}, &other, err));
        if (other.server_id != first->server_id || other.incarnation != first->incarnation)
            return fault_set(err, GKV_E_LOST, "%s has restarted, or is more than one server",
                             a.label);
    }
    log_info(&kv->log, "%s has %u lanes", a.label, first->lanes);
    return GKV_OK;
}

static gkv_status connect_listed(gkv *kv, uint64_t deadline_us, welcome *answer, fault *err)
{
    uint32_t count = kv->settings.address_count;
    uint64_t *ids = calloc(count, sizeof *ids);
    gkv_status status = ids ? GKV_OK : fault_no_memory(err);
    for (uint32_t i = 0; status == GKV_OK && i < count; i++) {
        status = connect_server(kv, i, deadline_us, answer, ids, err);
        answer->hangs_up = true;
    }
    if (status == GKV_OK)
        kv->servers_id = hash_bytes(ids, count * sizeof *ids, 0);
    free(ids);
    return status;
}

gkv_status connect_servers(gkv *kv, address *own, fault *err)
{
    uint64_t deadline_us = clock_now_us() + kv->settings.connect_timeout_us;
    roaming_stop(kv); /* an observer may have been connected before */
    roaming_free(kv);
    welcome answer;
    TRY(find_job(kv, deadline_us, &answer, own, err));
    if (!answer.map_bytes && kv->settings.makes_map)
        TRY(make_map(kv, deadline_us, &answer, err));
    return answer.map_bytes ? connect_slots(kv, &answer, deadline_us, own, err)
                            : connect_listed(kv, deadline_us, &answer, err);
}
