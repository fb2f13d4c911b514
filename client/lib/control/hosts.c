#include "client/lib/control/hosts.h"

#include "client/lib/calls.h"
#include "client/lib/control/connect.h"
#include "client/lib/control/roaming.h"
#include "client/lib/control/siblings.h"
#include "client/lib/errors.h"

#include <stdlib.h>

/* What a rank knows of its run's hosts. */
typedef struct survey {
    uint32_t size;
    uint64_t *machines;  /* by rank */
    uint64_t *groupings; /* the same, but 0 for a rank that is to be in no group */
    topology hosts;
    uint32_t servers, spare_servers; /* which are on no rank's host */
    bool one_machine;
} survey;

static bool is_spare(const survey *s, uint64_t machine)
{
    for (uint32_t rank = 0; machine && rank < s->size; rank++)
        if (s->machines[rank] == machine)
            return false;
    return true;
}

/* Sums would not be in rank order, and one rank's death would take its neighbours. */
static bool may_relay(const settings *s)
{
    return s->host_reduce == CHOICE_AUTO && !s->deterministic && s->on_loss == ON_LOSS_FAIL;
}

static uint64_t machine_of_all_shards(const gkv *kv)
{
    for (uint32_t i = 1; i < shard_count(kv); i++)
        if (kv->links[i].machine != kv->links[0].machine)
            return 0;
    return kv->links[0].machine;
}

static gkv_status take_survey(gkv *kv, reader machines, survey *s, fault *err)
{
    uint32_t size = s->size;
    s->one_machine = true;
    for (uint32_t rank = 0; rank < size; rank++) {
        s->machines[rank] = get_u64(&machines);
        s->one_machine &= s->machines[rank] == kv->machine;
    }
    TRY(check_read(&machines, "list of the ranks' hosts", err));

    const layout *l = worker_layout(kv->worker);
    s->servers = kv->roaming ? roaming_first_servers(kv) : has_servers(kv) ? l->servers : 0;
    for (uint32_t server = 0; server < s->servers; server++)
        s->spare_servers += is_spare(s, kv->links[l->first_shard[server]].machine);

    /* Ranks that have every shard beside them have no link to spare. */
    uint64_t hub = !kv->own_shard                            ? machine_of_all_shards(kv)
                   : s->one_machine && s->spare_servers == 0 ? kv->machine
                                                             : 0;
    for (uint32_t rank = 0; rank < size; rank++)
        s->groupings[rank] =
            s->machines[rank] == hub || !may_relay(&kv->settings) ? 0 : s->machines[rank];
    return topology_init(&s->hosts, s->groupings, size) ? GKV_OK : fault_no_memory(err);
}

/* Each group sums as much as any other, and each spare server what balances that. Two hosts have
 * nothing to gain from servers. */
static gkv_status spread_collectives(gkv *kv, const survey *s, bool checkpoints, fault *err)
{
    const topology *t = &s->hosts;
    const layout *l = worker_layout(kv->worker);
    uint32_t first_rank = has_servers(kv) ? shard_count(kv) : 0, count = 0;
    portion *all = calloc(first_rank + t->size, sizeof *all);
    if (!all)
        return fault_no_memory(err);

    bool uses_servers = s->spare_servers > 0 && t->groups > 2 && !s->one_machine;
    double share = uses_servers ? topology_group_share(t, s->spare_servers) : 1;
    for (uint32_t rank = 0; share > 0 && rank < t->size; rank++)
        all[count++] = (portion){first_rank + rank,
                                 s->one_machine ? 1 : share / group_size(t, t->group_of[rank])};
    for (uint32_t server = 0; uses_servers && server < l->servers; server++) {
        const uint32_t *first = &l->first_shard[server];
        for (uint32_t i = first[0]; i < first[1] && is_spare(s, kv->links[i].machine); i++)
            all[count++] = (portion){i, (double)s->servers / l->servers / (first[1] - first[0])};
    }
    bool as_keys = !has_servers(kv);
    for (uint32_t i = 1; i < count; i++)
        as_keys &= all[i].weight == all[0].weight;
    driver_claim(&kv->driver);
    worker_spread(kv->worker, all, as_keys ? 0 : count, checkpoints);
    driver_release(&kv->driver);
    return GKV_OK;
}

static gkv_status use_relays(gkv *kv, survey *s, fault *err)
{
    const topology *t = &s->hosts;
    uint32_t group = t->group_of[kv->rank];
    if (group_size(t, group) == 1 && !kv->sums_first)
        return GKV_OK;
    for (uint32_t i = 0; group_size(t, group) > 1 && i < group_size(t, group); i++)
        kv->group[kv->group_size++] = (int)group_rank(t, group, i);

    endpoint self;
    TRY(link_by_pointer(kv, (link_config){.role = TO_SIBLING, .rank = (uint32_t)kv->rank},
                        &kv->to_own_relay, &self, err));
    kv->to_own_relay.ends[0] = kv->to_own_relay.ends[1] = self;
    return worker_use_relays(kv->worker, &s->hosts, kv->machine, kv->sums_first)
               ? GKV_OK
               : fault_no_memory(err);
}

static gkv_status arrange(gkv *kv, survey *s, siblings *near, bool checkpoints, fault *err)
{
    if (s->hosts.groups < s->size)
        TRY(siblings_meet(kv, &s->hosts, s->groupings, near, err));
    if (kv->own_shard)
        TRY(spread_collectives(kv, s, checkpoints, err));
    kv->sums_first = kv->settings.mode == MODE_HYBRID && may_relay(&kv->settings) &&
                     !s->one_machine &&
                     topology_sums_first(&s->hosts, s->servers, s->servers - s->spare_servers);
    /* With the loop held throughout, so that no sibling is heard before there is a relay. */
    driver_claim(&kv->driver);
    gkv_status status = siblings_link(kv, near, err);
    if (status == GKV_OK)
        status = use_relays(kv, s, err);
    driver_release(&kv->driver);
    TRY(status);
    return kv->sums_first ? on_behalf(gkv_barrier(kv), err) : GKV_OK;
}

gkv_status arrange_hosts(gkv *kv, reader machines, bool checkpoints, fault *err)
{
    if (kv->settings.on_loss == ON_LOSS_CONTINUE)
        return GKV_OK;
    uint64_t *room = calloc(2 * (size_t)kv->size, sizeof *room);
    if (!room)
        return fault_no_memory(err);
    survey s = {(uint32_t)kv->size, room, room + kv->size};
    siblings near = {0};
    gkv_status status = take_survey(kv, machines, &s, err);
    if (status == GKV_OK)
        status = arrange(kv, &s, &near, checkpoints, err);
    siblings_fini(&near, status == GKV_OK ? NULL : err);
    topology_fini(&s.hosts);
    free(room);
    return status;
}

static bool relay_is_idle(gkv *kv)
{
    return worker_relay_idle(kv->worker);
}

static bool has_parted(gkv *kv)
{
    return worker_has_parted(kv->worker);
}

gkv_status leave_hosts(gkv *kv, fault *err)
{
    if (kv->group_size == 0 && !kv->sums_first)
        return GKV_OK;
    TRY(client_run_until(kv, relay_is_idle, UINT64_MAX, err));
    /* Any answer shows that the results before the question have arrived. */
    if (kv->sums_first)
        TRY(call_all(kv, rank_shards(kv), (frame){FRAME_WHY}, NULL, NULL, err));
    driver_claim(&kv->driver);
    worker_say_goodbye(kv->worker);
    driver_release(&kv->driver);
    return client_run_until(kv, has_parted, UINT64_MAX, err);
}
