#include "server/monitor/slot_samples.h"

#include "base/text.h"
#include "server/cluster/cluster.h"

#include <stdlib.h>

typedef struct sampling {
    slot_samples *all;
    void (*visit)(void *arg, const shard *s);
    void *arg;
} sampling;

static void add_map(void *arg, const char *job, const slot_map *m)
{
    slot_samples *all = ((sampling *)arg)->all;
    map_sample *sample = calloc(1, sizeof *sample + m->slot_count * sizeof *sample->slots);
    if (!sample) {
        fault_format(&all->trouble, GKV_E_MEMORY, "out of memory");
        return;
    }
    text_copy(sample->job, sizeof sample->job, job);
    sample->replicas = m->replicas;
    sample->slot_count = m->slot_count;
    for (uint32_t i = 0; i < m->slot_count; i++)
        sample->slots[i].lacks_backup = !slot_has_backup(&m->slots[i]);
    list_append(&all->maps, &sample->link);
}

map_sample *slot_samples_find(const slot_samples *all, const char *job)
{
    LIST_EACH (map_sample, m, &all->maps, link)
        if (strcmp(m->job, job) == 0)
            return m;
    return NULL;
}

/* Without etcd, the map goes on naming a copy that is lost. */
static void add_copy(void *arg, const char *job, uint32_t index, const replica_standing *standing)
{
    map_sample *m = slot_samples_find(((sampling *)arg)->all, job);
    if (!m || index >= m->slot_count)
        return;
    slot_sample *s = &m->slots[index];
    bool is_primary = standing->role == ROLE_PRIMARY;
    s->primaries += is_primary;
    s->backups += !is_primary;
    s->sent_bytes += standing->sent_bytes;
    s->lacks_backup |=
        is_primary ? standing->backing != BACKING_WHOLE : standing->role == ROLE_ORPHANED;
}

static void visit_primary(void *arg, const shard *s)
{
    const sampling *own = arg;
    own->visit(own->arg, s);
}

void slot_samples_init(slot_samples *all, cluster_node *node,
                       void (*visit)(void *arg, const shard *s), void *arg)
{
    *all = (slot_samples){.in_cluster = node != NULL};
    list_init(&all->maps);
    cluster_visitor v = {add_map, add_copy, visit_primary, &(sampling){all, visit, arg},
                         &all->trouble};
    all->reaches_etcd = node && cluster_visit(node, &v);
}

void slot_samples_fini(slot_samples *all)
{
    LIST_EACH (map_sample, m, &all->maps, link)
        free(m);
}

uint32_t count_without_backup(const map_sample *m)
{
    uint32_t count = 0;
    for (uint32_t i = 0; m->replicas > 1 && i < m->slot_count; i++)
        count += m->slots[i].lacks_backup;
    return count;
}
