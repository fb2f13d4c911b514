#include "client/lib/control/locate.h"

#include "base/clock.h"
#include "base/text.h"
#include "client/lib/control/roaming.h"

#define SCOUT_AFTER_US 100000
#define SCOUT_PATIENCE_US 1000000

errand errand_about(const gkv *kv, errand_kind kind)
{
    errand e = {kind};
    text_copy(e.job, sizeof e.job, kv->settings.job ? kv->settings.job : "");
    return e;
}

static bool is_interrupted(void *arg)
{
    return client_interrupted(arg);
}

gkv_status run_errand(gkv *kv, const address *to, const errand *e, dial_config how, welcome *answer,
                      fault *err)
{
    hello greeting = kv->greeting;
    greeting.errand = *e;
    how.security = kv->security;
    how.give_up = is_interrupted;
    how.arg = kv;
    dialled got;
    TRY(dial(to, &greeting, &how, &got, err));
    stream_close(&got.stream);
    *answer = got.answer;
    return GKV_OK;
}

gkv_status read_map(const welcome *answer, slot_map *out, fault *err)
{
    return get_slot_map(&(reader){answer->map, answer->map_bytes}, out, err);
}

/* A server that knows of no map settles it. */
bool scout(scouting *s, uint64_t began_us)
{
    const settings *own = &s->kv->settings;
    if (s->is_over || (began_us && clock_now_us() < max_u64(began_us + SCOUT_AFTER_US, s->next_us)))
        return s->has_found;
    errand locate = errand_about(s->kv, ERRAND_LOCATE);
    for (uint32_t i = 1; !s->is_over && i < own->address_count; i++) {
        welcome answer;
        dial_config how = {.once = true, .deadline_us = clock_now_us() + SCOUT_PATIENCE_US};
        gkv_status status =
            run_errand(s->kv, &own->addresses[i], &locate, how, &answer, &(fault){0});
        s->is_over = !is_passing(status);
        s->has_found = status == GKV_OK && answer.map_bytes > 0;
        if (s->has_found)
            *s->answer = answer;
    }
    s->next_us = clock_now_us() + SCOUT_PATIENCE_US;
    return s->has_found;
}

static gkv_status check_in_cluster(const gkv *kv, uint32_t index, const welcome *answer, fault *err)
{
    if (*answer->name)
        return GKV_OK;
    return fault_set(
        err, GKV_E_UNSUPPORTED,
        "replicas and spare slots need an etcd, and server %s has none: start one, and "
        "give every gradkvd --etcd http://HOST:2379",
        address_format(&kv->settings.addresses[index]).text);
}

gkv_status make_map(gkv *kv, uint64_t deadline_us, welcome *answer, fault *err)
{
    const settings *s = &kv->settings;
    dial_config how = {.deadline_us = deadline_us};
    errand introduce = errand_about(kv, ERRAND_INTRODUCE), create = errand_about(kv, ERRAND_CREATE);
    TRY(check_in_cluster(kv, 0, answer, err));
    for (uint32_t i = 0; i < s->address_count; i++) {
        TRY(run_errand(kv, &s->addresses[i], &introduce, how, answer, err));
        TRY(check_in_cluster(kv, i, answer, err));
        if (answer->map_bytes)
            return GKV_OK;
        if (strlen(create.servers) + strlen(answer->name) + 2 > sizeof create.servers)
            return fault_set(err, GKV_E_INVALID,
                             "the addresses of a job's servers may have %d bytes in all",
                             MOST_SERVER_NAMES_BYTES);
        text_append(create.servers, sizeof create.servers, "%s%s", i ? "," : "", answer->name);
    }
    create.replicas = (uint8_t)s->replicas;
    create.slot = (uint32_t)s->slots;
    TRY(run_errand(kv, &s->addresses[0], &create, how, answer, err));
    return answer->map_bytes
               ? GKV_OK
               : fault_set(err, GKV_E_LOST, "job '%s' was dropped as it was made", s->job);
}

gkv_status forget_map(gkv *kv, fault *err)
{
    errand forget = errand_about(kv, ERRAND_FORGET);
    address to;
    welcome answer;
    TRY(roaming_first_slot(kv, &to, &forget.birth, err));
    dial_config how = {.once = true, .deadline_us = clock_now_us() + kv->settings.timeout_us};
    if (run_errand(kv, &to, &forget, how, &answer, err) != GKV_OK)
        return fault_prefix(err, "its data is gone, but not its map");
    client_fail(kv, &(fault){GKV_E_LOST, "dropped its job"}, 0);
    return GKV_OK;
}
