/* Reading and changing a job's map. These calls only run errands, so they need no slot. */
#include "base/text.h"
#include "client/lib/cluster/canvass.h"
#include "client/lib/cluster/census.h"
#include "client/lib/cluster/map_view.h"
#include "client/lib/control/locate.h"

#include <stdio.h>
#include <stdlib.h>

#define MOST_NAMED 8 /* jobs or slots, in a message */

typedef struct office {
    gkv kv; /* only what client_configure() gives it */
    slot_map map;
    address informant; /* that has given the map */
} office;

/* ---- Finding the map ---- */

static gkv_status take_only_job(settings *s, const census *c, fault *err)
{
    if (c->present.len == 0)
        return (*err = c->absence).status;
    if (c->job_count == 0)
        return fault_set(err, GKV_E_NOT_FOUND,
                         "the servers have no job with replicas or spare slots");
    if (c->job_count == 1)
        return (s->job = strdup(c->jobs[0])) ? GKV_OK : fault_no_memory(err);
    fault_format(err, GKV_E_INVALID,
                 "the servers have %zu jobs with maps, so name one:", c->job_count);
    for (size_t i = 0; i < min_u64(c->job_count, MOST_NAMED); i++)
        text_append(err->message, sizeof err->message, "%s '%s'", i ? "," : "", c->jobs[i]);
    return err->status;
}

static gkv_status choose_job(gkv *kv, fault *err)
{
    census c = {0};
    gkv_status status = census_take(&c, kv, kv->settings.connect_timeout_us, err);
    if (status == GKV_OK)
        status = take_only_job(&kv->settings, &c, err);
    census_fini(&c);
    return status;
}

/* How much the answer is worth. A daemon that is cut off from etcd has what it last read. */
static int credit(const canvassed *c)
{
    if (c->failure.status != GKV_OK)
        return is_silent(c) ? 0 : 2;
    return !c->answer.map_bytes ? 1 : c->answer.is_cut_off ? 3 : 4;
}

static gkv_status take_map(office *o, const canvassed *c, fault *err)
{
    const char *job = o->kv.settings.job;
    if (c->failure.status != GKV_OK)
        return (*err = c->failure).status;
    if (!*c->answer.name)
        return fault_set(err, GKV_E_NOT_FOUND, "job '%s' has no map: server %s runs without --etcd",
                         job, address_format(&c->to).text);
    if (!c->answer.map_bytes)
        return fault_set(err, GKV_E_NOT_FOUND,
                         "there is no job '%s' with a map, which a job gets when it is made with "
                         "replicas=2 or with more slots than servers",
                         job);
    o->informant = c->to;
    return read_map(&c->answer, &o->map, err);
}

static gkv_status find_map(office *o, fault *err)
{
    const settings *s = &o->kv.settings;
    canvassed *each = calloc(s->address_count, sizeof *each), *best = each;
    if (!each)
        return fault_no_memory(err);
    for (uint32_t i = 0; i < s->address_count; i++)
        each[i].to = s->addresses[i];
    errand locate = errand_about(&o->kv, ERRAND_LOCATE);
    canvass(&o->kv, &locate, each, s->address_count);
    for (uint32_t i = 1; i < s->address_count; i++)
        best = credit(&each[i]) > credit(best) ? &each[i] : best;
    gkv_status status = take_map(o, best, err);
    free(each);
    return status;
}

static gkv_status office_init(office *o, const char *options, fault *err)
{
    char *own;
    if (asprintf(&own, "%s role=observer mode=ps", options ? options : "") < 0)
        return fault_no_memory(err);
    gkv_status status = client_configure(&o->kv, own, err);
    free(own);
    TRY(status);
    if (!o->kv.settings.job)
        TRY(choose_job(&o->kv, err));
    return find_map(o, err);
}

/* ---- Changing it ---- */

static gkv_status ask_name(office *o, errand *change, canvassed *server, fault *err)
{
    /* For a server that is to join, this also finds a job of that name that has no map. */
    errand introduce = change->kind == ERRAND_ADD ? errand_about(&o->kv, ERRAND_INTRODUCE)
                                                  : (errand){ERRAND_INTRODUCE};
    canvass(&o->kv, &introduce, server, 1);
    if (server->failure.status != GKV_OK)
        return (*err = server->failure).status;
    if (!*server->answer.name)
        return fault_set(err, GKV_E_UNSUPPORTED, "%s runs without --etcd",
                         address_format(&server->to).text);
    text_copy(change->servers, sizeof change->servers, server->answer.name);
    return GKV_OK;
}

static gkv_status plan_addition(office *o, errand *add, canvassed *server, fault *err)
{
    TRY(ask_name(o, add, server, err));
    slot_map known = {0};
    if (server->answer.map_bytes)
        TRY(read_map(&server->answer, &known, err));
    if (known.birth == o->map.birth)
        return GKV_OK;
    return fault_set(err, GKV_E_MISMATCH,
                     "%s does not know job '%s': give it the --etcd and --cluster of the others",
                     add->servers, add->job);
}

static gkv_status check_silent(office *o, const char *name, fault *err)
{
    canvassed server;
    errand ask = errand_about(&o->kv, ERRAND_SURVEY);
    TRY(address_parse(&server.to, name, err));
    canvass(&o->kv, &ask, &server, 1);
    if (is_silent(&server))
        return GKV_OK;
    return fault_set(err, GKV_E_BUSY,
                     "%s is not gone: it still answers, so remove it in the ordinary way, which "
                     "moves its data",
                     name);
}

static gkv_status check_no_loss(const office *o, const char *name, fault *err)
{
    char slots[MOST_NAMED * 8] = "";
    uint8_t gone = slot_map_find(&o->map, name);
    uint32_t count = 0;
    for (uint32_t i = 0; i < o->map.slot_count; i++) {
        if (o->map.slots[i].primary.server != gone || slot_has_backup(&o->map.slots[i]))
            continue;
        if (++count <= MOST_NAMED)
            text_append(slots, sizeof slots, "%s%u", count > 1 ? ", " : "", i);
    }
    if (count == 0)
        return GKV_OK;
    return fault_set(err, GKV_E_DATA,
                     "%s has the only live copy of %u of the %u slots of job '%s' (%s%s). Their "
                     "share of the keys and publications would be lost, and of the checkpoints too "
                     "unless a former backup still has its files",
                     name, count, o->map.slot_count, o->kv.settings.job, slots,
                     count > MOST_NAMED ? ", ..." : "");
}

static gkv_status plan_removal(office *o, errand *remove, canvassed *server, uint32_t flags,
                               fault *err)
{
    text_copy(remove->servers, sizeof remove->servers, address_format(&server->to).text);
    if (slot_map_find(&o->map, remove->servers) == NO_SERVER)
        ask_name(o, remove, server, err); /* or else it keeps the name that it was given */
    if (slot_map_find(&o->map, remove->servers) == NO_SERVER)
        return fault_set(err, GKV_E_NOT_FOUND,
                         "%s is not a server of job '%s': 'gradkv servers' lists them",
                         remove->servers, remove->job);
    remove->is_gone = flags & GKV_GONE;
    if (!remove->is_gone)
        return GKV_OK;
    TRY(check_silent(o, remove->servers, err));
    return flags & GKV_ACCEPT_LOSS ? GKV_OK : check_no_loss(o, remove->servers, err);
}

static gkv_status change_map(office *o, errand *change, const char *server_address, uint32_t flags,
                             fault *err)
{
    canvassed server, informant = {o->informant};
    change->birth = o->map.birth;
    TRY(address_parse(&server.to, server_address, err));
    TRY(change->kind == ERRAND_ADD ? plan_addition(o, change, &server, err)
                                   : plan_removal(o, change, &server, flags, err));
    canvass(&o->kv, change, &informant, 1);
    return take_map(o, &informant, err);
}

/* ---- The calls ---- */

/* With ERRAND_LOCATE it changes nothing. */
static gkv_status attend(const char *options, errand_kind kind, const char *server, uint32_t flags,
                         gkv_map **map)
{
    fault *err = thread_fault();
    if (map)
        *map = NULL;
    if (!server)
        return fault_set(err, GKV_E_INVALID, "the server's address is NULL");
    office *o = calloc(1, sizeof *o);
    if (!o)
        return fault_no_memory(err);
    gkv_status status = office_init(o, options, err);
    errand change = errand_about(&o->kv, kind);
    if (status == GKV_OK && kind != ERRAND_LOCATE)
        status = change_map(o, &change, server, flags, err);
    if (status == GKV_OK && map)
        status = map_view_new(&o->kv, &o->map, change.servers, map, err);
    tls_context_unref(o->kv.security);
    settings_fini(&o->kv.settings);
    free(o);
    return status;
}

gkv_status gkv_read_map(const char *options, gkv_map **map)
{
    if (!map)
        return fault_set(thread_fault(), GKV_E_INVALID, "there is nowhere to put the map");
    return attend(options, ERRAND_LOCATE, "", 0, map);
}

gkv_status gkv_add_server(const char *options, const char *server, gkv_map **map)
{
    return attend(options, ERRAND_ADD, server, 0, map);
}

gkv_status gkv_remove_server(const char *options, const char *server, uint32_t flags, gkv_map **map)
{
    if (flags != 0 && flags != GKV_GONE && flags != (GKV_GONE | GKV_ACCEPT_LOSS))
        return fault_set(thread_fault(), GKV_E_INVALID,
                         "a loss can be accepted only for a server that is gone, and there are no "
                         "other flags");
    return attend(options, ERRAND_REMOVE, server, flags, map);
}
