/* Which ranks share a host, and what follows from that. Every rank works it out alike.
 *
 * A *machine* is a number that all processes of one host have, or 0 for one that cannot tell. A
 * *group* is ranks of one machine that sum their values before they send them. */
#pragma once

#include "schema/placement.h"

#define MAX_GROUP_RANKS 16

typedef struct topology {
    uint32_t size, groups;
    uint32_t *group_of; /* by rank; groups are in the order of their lowest ranks */
    uint32_t *ranks;    /* group by group */
    uint32_t *first;    /* group i has those from ranks[first[i]] to ranks[first[i + 1]] */
} topology;

/* With no `machines`, each rank is a group. False when out of memory. */
bool topology_init(topology *t, const uint64_t *machines, uint32_t size);
void topology_fini(topology *t);

static inline uint32_t group_size(const topology *t, uint32_t group)
{
    return t->first[group + 1] - t->first[group];
}

/* Its ranks, round and round. */
static inline uint32_t group_rank(const topology *t, uint32_t group, uint32_t turn)
{
    return t->ranks[t->first[group] + turn % group_size(t, group)];
}

/* Whether the busiest link carries less if stored keys are summed over all groups before they go to
 * the servers, of which so many are on a rank's host. */
bool topology_sums_first(const topology *t, uint32_t servers, uint32_t beside_ranks);

/* How much of a collective a group sums, against 1 for each of so many servers with a host of their
 * own. That loads all links alike. */
double topology_group_share(const topology *t, uint32_t spare_servers);
