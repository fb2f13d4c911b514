#include "server/monitor/reading.h"

static void add_shard(void *arg, const shard *s)
{
    reading *r = arg;
    job_samples_add(&r->jobs, s);
    r->out_of_memory |= r->jobs.out_of_memory;
    r->out_of_memory |= !publication_samples_add(&r->publications, s);
}

void reading_begin(reading *r, struct cluster_node *cluster, quotas *memory)
{
    list_init(&r->publications);
    slot_samples_init(&r->slots, cluster, add_shard, r);
    LIST_EACH (map_sample, m, &r->slots.maps, link)
        m->memory_bytes = quotas_job_bytes(memory, m->job);
    r->memory_bytes = quotas_total_bytes(memory);
}

void reading_add_lane(void *arg, shard_host *h)
{
    reading *r = arg;
    host_stats stats = host_get_stats(h);
    add_counters(&r->hosts, &stats, sizeof stats);
    add_shard(r, host_shard(h));
}

void reading_end(reading *r)
{
    job_samples_merge(&r->jobs);
}

void reading_fini(reading *r)
{
    slot_samples_fini(&r->slots);
    job_samples_fini(&r->jobs);
    publication_samples_fini(&r->publications);
}
