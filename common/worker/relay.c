#include "worker/relay.h"

#include "worker/merge.h"

#include <stdlib.h>

bool worker_use_relays(worker *w, topology *hosts, uint64_t machine, bool sums_first)
{
    relay *r = w->relay = calloc(1, sizeof *r);
    if (!r)
        return false;
    *r = (relay){*hosts,
                 hosts->group_of[w->rank],
                 machine,
                 sums_first,
                 calloc(w->size, sizeof(worker_link *)),
                 calloc(w->size, sizeof *r->drains)};
    *hosts = (topology){0};
    list_init(&r->waiting);
    list_init(&r->under_way);
    for (uint32_t i = 0; r->links && i < w->link_count; i++) {
        worker_link *c = w->links[i];
        if (c->sibling || (sums_first && c->rank != RANK_ANY))
            r->links[c->rank] = c; /* a sibling's comes after that to its shard */
    }
    return r->links && r->drains;
}

void relay_free(relay *r)
{
    if (!r)
        return;
    merges_free(r);
    map_fini(&r->legs);
    map_fini(&r->waiting_by_strand);
    map_fini(&r->inflows);
    topology_fini(&r->hosts);
    free(r->links);
    free(r->drains);
    free(r);
}

/* ---- Legs ---- */

bool relay_number_leg(flow *l)
{
    relay *r = l->link->worker->relay;
    do
        r->next_leg++;
    while (r->next_leg == 0 || map_get(&r->legs, r->next_leg));
    l->leg = map_put(&r->legs, r->next_leg, l) ? r->next_leg : 0;
    return l->leg != 0;
}

void relay_forget_leg(const flow *l)
{
    map_remove(&l->link->worker->relay->legs, l->leg);
}

static flow *addressee(const worker_link *c, const frame *f)
{
    flow *l = c->worker->relay ? map_get(&c->worker->relay->legs, f->leg) : NULL;
    return l && l->link == c ? l : NULL;
}

slice relay_destination(const worker_link *c, const frame *f)
{
    flow *l = addressee(c, f);
    return l && l->ops->destination ? l->ops->destination(l, f) : (slice){0};
}

/* ---- Draining and leaving ---- */

void relay_drain(worker *w)
{
    const relay *r = w->relay;
    for (uint32_t i = 0; r && i < group_size(&r->hosts, r->group); i++)
        outbox_add(&r->links[group_rank(&r->hosts, r->group, i)]->out, &(frame){FRAME_EXCUSE},
                   NULL);
}

static bool group_has_drained(const relay *r)
{
    for (uint32_t i = 0; i < group_size(&r->hosts, r->group); i++)
        if (r->drains[group_rank(&r->hosts, r->group, i)] == r->group_drains)
            return false;
    return true;
}

/* Other groups hear of it after the offers that this brings about. */
static gkv_status excuse(worker *w, uint32_t rank, fault *err)
{
    relay *r = w->relay;
    r->drains[rank]++;
    TRY(merges_reconsider(w, err));
    if (!r->sums_first || !group_has_drained(r))
        return GKV_OK;
    r->group_drains++;
    for (uint32_t other = 0; other < w->size; other++)
        if (r->hosts.group_of[other] != r->group)
            outbox_add(&r->links[other]->out, &(frame){FRAME_EXCUSE}, NULL);
    return GKV_OK;
}

/* A merge that still waits is of a round that this rank has had no part in, and that fails. */
bool worker_relay_idle(const worker *w)
{
    const relay *r = w->relay;
    for (uint32_t rank = 0; r && rank < w->size; rank++)
        if (r->links[rank] && !r->links[rank]->ended && r->links[rank]->out.frames.count > 0)
            return worker_failure(w) != NULL;
    return !r || list_empty(&r->under_way) || worker_failure(w);
}

static bool is_other_sibling(const worker_link *c)
{
    return c->sibling && c->rank != c->worker->rank && !c->ended;
}

void worker_say_goodbye(worker *w)
{
    for (uint32_t i = 0; !worker_failure(w) && i < w->link_count; i++) {
        worker_link *c = w->links[i];
        if (is_other_sibling(c)) {
            c->parted = true;
            outbox_add(&c->out, &(frame){FRAME_GOODBYE}, NULL);
        }
    }
}

bool worker_has_parted(const worker *w)
{
    for (uint32_t i = 0; !worker_failure(w) && i < w->link_count; i++)
        if (is_other_sibling(w->links[i]))
            return false;
    return true;
}

gkv_status relay_take(worker_link *c, const frame *f, slice payload, fault *err)
{
    worker *w = c->worker;
    flow *l = f->type == FRAME_RETURN ? addressee(c, f) : NULL;
    if (l)
        return l->ops->take(l, f, payload, err);

    switch (relay_link(w, c->rank) == c ? f->type : 0) {
    case FRAME_OFFER:
        return merge_take_offer(c, f, payload, err);
    case FRAME_SHARE:
        return merge_take_share(c, f, payload, err);
    case FRAME_EXCUSE:
        return excuse(w, c->rank, err);
    case FRAME_GOODBYE:
        if (!is_other_sibling(c))
            break;
        link_end(c);
        return GKV_OK;
    default:
        break;
    }
    return fault_protocol(err, "a frame of type %u, which is not for a worker", f->type);
}
