#include "schema/topology.h"

#include "base/map.h"

#include <stdlib.h>

/* Numbers the groups, and leaves the size of each in the `first` of the next. */
static bool form_groups(topology *t, const uint64_t *machines)
{
    map filling = {0}; /* by machine: the size of its last group */
    bool ok = true;
    for (uint32_t rank = 0; ok && rank < t->size; rank++) {
        uint64_t machine = machines ? machines[rank] : 0;
        uint32_t *count = map_get(&filling, machine);
        if (!count) {
            count = &t->first[++t->groups];
            ok = machine == 0 || map_put(&filling, machine, count);
        }
        t->group_of[rank] = (uint32_t)(count - t->first) - 1;
        if (++*count == MAX_GROUP_RANKS)
            map_remove(&filling, machine);
    }
    map_fini(&filling);
    return ok;
}

bool topology_init(topology *t, const uint64_t *machines, uint32_t size)
{
    uint32_t *room = calloc(3 * (size_t)size + 1, sizeof *room);
    *t = (topology){.size = size, .group_of = room};
    if (!room)
        return false;
    t->ranks = room + size;
    t->first = t->ranks + size;
    if (!form_groups(t, machines))
        return false;
    /* Each begins as its group's beginning, and is counted up to its end. */
    for (uint32_t group = 0, before = 0; group < t->groups; group++) {
        uint32_t count = t->first[group + 1];
        t->first[group + 1] = before;
        before += count;
    }
    for (uint32_t rank = 0; rank < size; rank++)
        t->ranks[t->first[t->group_of[rank] + 1]++] = rank;
    return true;
}

void topology_fini(topology *t)
{
    free(t->group_of);
    *t = (topology){0};
}

/* In models on a link: a group sends (n - 1) / n to the others, as much back, and 1 / n on. */
bool topology_sums_first(const topology *t, uint32_t servers, uint32_t beside_ranks)
{
    double n = t->groups, k = servers;
    double straight = (beside_ranks < servers ? n : n - 1) / k;
    double summed = (2 * n - 1) / n + (beside_ranks > 0 ? (n - 1) / n / k : 0);
    return summed < straight;
}

/* These are the shares of BytePS (Jiang et al., OSDI 2020). */
double topology_group_share(const topology *t, uint32_t spare_servers)
{
    uint32_t n = t->groups;
    return spare_servers < n ? (double)(n - spare_servers) / (2.0 * (n - 1)) : 0;
}
