/* A rank as a relay: it sums what other ranks give to a round, so that a link carries it once.
 *
 * Each rank still begins its contribution at the shard itself, so the shard alone decides who takes
 * part, with what weight, and whether the round is skipped. A relay only does arithmetic. It waits
 * for the ranks that the shard waits for anyway, and leaves every disagreement for it to report. */
#pragma once

#include "schema/topology.h"
#include "worker/link.h"
#include "worker/state.h"

typedef struct relay {
    topology hosts;
    uint32_t group; /* this rank's */
    uint64_t machine;
    bool sums_first;     /* stored keys go on from each group's relay to one that sums all groups */
    worker_link **links; /* by rank; NULL for those that it has nothing to do with */
    uint32_t *drains;    /* by rank: how often it has been excused, or its group has */
    uint32_t group_drains;

    map legs; /* flows, by number */
    uint32_t next_leg;

    list waiting; /* merges that lack an offer, oldest first */
    map waiting_by_strand;
    list under_way; /* and the others */
    map inflows;    /* that have values to come, by sender and leg */
} relay;

void relay_free(relay *r); /* accepts NULL */

static inline worker_link *relay_link(const worker *w, uint32_t rank)
{
    return w->relay && rank < w->size ? w->relay->links[rank] : NULL;
}

/* Gives a flow a number, by which its results find it. False when out of memory. */
bool relay_number_leg(flow *l);
void relay_forget_leg(const flow *l);

/* This rank drains, and has offered all that it is going to. */
void relay_drain(worker *w);

/* As answer_destination() and answer_take(), for the frames of relays. */
slice relay_destination(const worker_link *c, const frame *f);
gkv_status relay_take(worker_link *c, const frame *f, slice payload, fault *err);
