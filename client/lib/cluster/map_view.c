#include "client/lib/cluster/map_view.h"

#include "client/lib/cluster/canvass.h"
#include "client/lib/control/locate.h"
#include "client/lib/listing.h"
#include "wire/survey.h"

#include <stdlib.h>

typedef struct map_view {
    gkv_map map;
    gkv_list *memory; /* that this is in too */
    gkv_server_info servers[MOST_MAP_SERVERS];
    gkv_slot_info slots[MOST_MAP_SLOTS];
    const gkv_server_info *server_list[MOST_MAP_SERVERS];
    const gkv_slot_info *slot_list[MOST_MAP_SLOTS];
    uint8_t services[MOST_MAP_SLOTS]; /* the best that any server claims, as the map may be old */
} map_view;

static gkv_status read_survey(const canvassed *c, const char *name, job_survey *out, fault *err)
{
    if (c->failure.status != GKV_OK)
        return (*err = c->failure).status;
    if (strcmp(c->answer.name, name) != 0)
        return fault_set(err, GKV_E_MISMATCH,
                         "the daemon there lacks --etcd, or advertises another address");
    return get_job_survey(&(reader){c->answer.map, c->answer.map_bytes}, out, err);
}

static void add_server(map_view *v, const map_server *server, const canvassed *c)
{
    job_survey said;
    fault why;
    bool answers = read_survey(c, server->name, &said, &why) == GKV_OK;
    gkv_server_info *info = &v->servers[v->map.server_count];
    *info = (gkv_server_info){
        .address = listing_text(v->memory, server->name),
        .leaving = server->leaving,
        .answers = answers,
        .reaches_etcd = answers && !c->answer.is_cut_off,
        .problem = listing_text(v->memory, answers ? said.trouble : why.message),
    };
    v->server_list[v->map.server_count++] = info;
    v->map.etcd_reached &= !answers || info->reaches_etcd;
    for (size_t i = 0; answers && i < MOST_MAP_SLOTS; i++)
        v->services[i] = (uint8_t)max_u64(v->services[i], said.slots[i]);
}

static const char *address_of(const map_view *v, uint8_t server)
{
    return server == NO_SERVER ? "" : v->servers[server].address;
}

static const char *state_of(const map_slot *s, slot_service service, bool lacks_backup)
{
    if (service == SERVICE_NONE)
        return "unreachable";
    if (service == SERVICE_SEEDING)
        return "copying";
    if (lacks_backup)
        return "no backup";
    return slot_is_in_place(s) ? "ok" : "misplaced";
}

static void add_slot(map_view *v, const map_slot *s)
{
    slot_service service = v->services[v->map.slot_count];
    bool is_backed =
        service == SERVICE_BACKED && slot_has_backup(s) && v->servers[s->backup.server].answers;
    gkv_slot_info *info = &v->slots[v->map.slot_count];
    *info = (gkv_slot_info){
        .primary = address_of(v, s->primary.server),
        .backup = is_backed ? address_of(v, s->backup.server) : "",
        .wanted_primary = address_of(v, s->wanted_primary),
        .wanted_backup = address_of(v, s->wanted_backup),
        .state = state_of(s, service, v->map.replicas > 1 && !is_backed),
    };
    v->slot_list[v->map.slot_count++] = info;
    v->map.redundant &= is_backed;
    v->map.settled &= strcmp(info->state, "ok") == 0;
}

static gkv_status fill(map_view *v, gkv *kv, const slot_map *m, canvassed *each, fault *err)
{
    errand ask = errand_about(kv, ERRAND_SURVEY);
    ask.birth = m->birth;
    for (uint32_t i = 0; i < m->server_count; i++)
        TRY(address_parse(&each[i].to, m->servers[i].name, err));
    canvass(kv, &ask, each, m->server_count);
    for (uint32_t i = 0; i < m->server_count; i++)
        add_server(v, &m->servers[i], &each[i]);
    for (uint32_t i = 0; i < m->slot_count; i++)
        add_slot(v, &m->slots[i]);
    return v->memory->failed ? fault_no_memory(err) : GKV_OK;
}

gkv_status map_view_new(gkv *kv, const slot_map *m, const char *concerned, gkv_map **out,
                        fault *err)
{
    gkv_list *memory = listing_new(LIST_OF_NOTHING);
    map_view *v = memory ? listing_alloc(memory, sizeof *v) : NULL;
    canvassed *each = v ? calloc(m->server_count, sizeof *each) : NULL;
    if (!each) {
        gkv_list_free(memory);
        return fault_no_memory(err);
    }
    v->memory = memory;
    v->map = (gkv_map){
        .job = listing_text(memory, kv->settings.job),
        .replicas = m->replicas,
        .redundant = m->replicas > 1,
        .settled = true,
        .etcd_reached = true,
        .servers = v->server_list,
        .slots = v->slot_list,
        .concerned = listing_text(memory, concerned),
    };
    gkv_status status = fill(v, kv, m, each, err);
    free(each);
    if (status == GKV_OK)
        *out = &v->map;
    else
        gkv_list_free(memory);
    return status;
}

void gkv_map_free(gkv_map *map)
{
    if (map)
        gkv_list_free(CONTAINER_OF(map, map_view, map)->memory);
}
