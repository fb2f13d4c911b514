#include "client/lib/control/connect.h"

#include "base/clock.h"
#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>

#define FIRST_WARNING_US 10000000

static bool give_up(void *arg)
{
    attempt *a = arg;
    uint64_t now_us = clock_now_us();
    if (now_us >= a->warn_us) {
        const char *why = a->last_try->message;
        log_warn(&a->kv->log, "waiting %s for %s%s%s", text_duration(now_us - a->began_us).text,
                 a->label, *why ? ": " : "", why);
        a->warn_us = now_us + a->kv->settings.stall_warning_us;
    }
    return a->kv->failed || client_interrupted(a->kv);
}

gkv_status prepare_link(gkv *kv, fault *err)
{
    TRY(client_health(kv, err));
    conn **conns = realloc(kv->conns, (shard_count(kv) + 1) * sizeof(conn *));
    if (!conns)
        return fault_no_memory(err);
    kv->conns = conns;
    conns[shard_count(kv)] = NULL;
    return GKV_OK;
}

static gkv_status attach_stream(gkv *kv, stream s, link_config config, fault *err)
{
    if (prepare_link(kv, err) != GKV_OK) {
        stream_close(&s);
        return err->status;
    }
    conn *c = conn_new(kv->loop, s, worker_pool(kv->worker), kv->settings.timeout_us);
    endpoint end;
    config.wake = conn_wake;
    config.wake_arg = c;
    if (c && worker_add_link(kv->worker, &config, &end)) {
        conn_attach(c, end);
        kv->conns[shard_count(kv) - 1] = c;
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
    a->began_us = clock_now_us();
    a->warn_us = a->began_us + min_u64(FIRST_WARNING_US, kv->settings.stall_warning_us);
    a->last_try = err;
    *err->message = '\0';
    how.security = kv->security;
    how.give_up = give_up;
    how.arg = a;
    how.shares_memory = kv->settings.shared_memory == CHOICE_AUTO;
    if (how.once)
        how.deadline_us = a->began_us + max_u64(kv->settings.timeout_us, FIRST_WARNING_US);
    dialled got;
    if (dial(to, &greeting, &how, &got, err) != GKV_OK) {
        TRY(client_health(kv, err));
        return err->status;
    }
    *answer = got.answer;
    a->own = got.own;
    if (lane == 0 && got.stream.shared)
        log_info(&kv->log, "%s is reached through shared memory", a->label);
    else if (lane == 0)
        log_info(&kv->log, "%s is reached over TCP: %s", a->label, answer->declined);
    driver_claim(&kv->driver);
    gkv_status status = attach_stream(
        kv, got.stream, (link_config){a->label, lane == 0, .version = answer->version}, err);
    driver_release(&kv->driver);
    return status;
}

static gkv_status connect_server(gkv *kv, uint32_t index, uint64_t deadline_us, fault *err)
{
    const address *to = &kv->settings.addresses[kv->map.slots[index].node];
    attempt a = {kv};
    snprintf(a.label, sizeof a.label, "server %s", address_format(to).text);
    welcome first, other;
    TRY(link_to(&a, to, 0, (dial_config){.deadline_us = deadline_us}, &first, err));
    kv->server_ids[index] = first.server_id;
    for (uint32_t i = 0; i < index; i++)
        if (kv->server_ids[i] == first.server_id)
            return fault_set(err, GKV_E_INVALID, "servers: %s and %s are the same server",
                             server_of(kv, i).text, address_format(to).text);
    for (uint32_t lane = 1; lane < first.lanes; lane++) {
        TRY(link_to(&a, to, lane, (dial_config){.once = true}, &other, err));
        if (other.server_id != first.server_id || other.incarnation != first.incarnation)
            return fault_set(err, GKV_E_LOST, "%s has restarted, or is more than one server",
                             a.label);
    }
    log_info(&kv->log, "%s has %u lanes", a.label, first.lanes);
    return GKV_OK;
}

gkv_status connect_servers(gkv *kv, fault *err)
{
    uint64_t deadline_us = clock_now_us() + kv->settings.connect_timeout_us;
    kv->server_ids = calloc(kv->settings.address_count, sizeof *kv->server_ids);
    if (!kv->server_ids || !slot_map_init(&kv->map, kv->settings.address_count))
        return fault_no_memory(err);
    for (uint32_t i = 0; i < kv->map.count; i++)
        TRY(connect_server(kv, i, deadline_us, err));
    return GKV_OK;
}
