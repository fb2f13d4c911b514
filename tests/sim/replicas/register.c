#include "tests/sim/replicas/register.h"

#include "tests/sim/census.h"
#include "tests/sim/os/network.h"

#include <stdlib.h>

#define PATIENCE_US 300000

process register_process;

static struct {
    writer value;
    uint64_t revision;
    uint32_t latency_us;
} kept;

void register_start(uint32_t latency_us)
{
    register_process = (process){"etcd"};
    kept.revision = 0;
    kept.latency_us = latency_us;
}

void register_finish(void)
{
    writer_fini(&kept.value);
}

static bool passes(const process *from, const process *to)
{
    fiber_sleep(any_scale(&sim_dice, 4, kept.latency_us));
    return !process_self()->killed && !network_is_cut_from(from, to);
}

static gkv_status time_out(fault *err)
{
    fiber_sleep(process_self()->killed ? 0 : PATIENCE_US);
    return fault_set(err, GKV_E_TIMEOUT, "etcd does not answer");
}

static gkv_status read_map(void *self, registry_visitor *visit, void *arg, fault *err)
{
    (void)self;
    if (!passes(process_self(), &register_process))
        return time_out(err);
    writer value = {0};
    uint64_t revision = kept.revision;
    put_bytes(&value, kept.value.data, kept.value.len);
    bool arrives = passes(&register_process, process_self());
    if (arrives && revision)
        visit(arg, "j", (reader){value.data, value.len}, revision);
    writer_fini(&value);
    return arrives ? GKV_OK : time_out(err);
}

static void say_map(const slot_map *m)
{
    for (uint32_t i = 0; i < m->slot_count; i++) {
        const map_slot *s = &m->slots[i];
        sim_say("MAP %u: slot %u is on %s, backup %s%s", (unsigned)m->epoch, i,
                m->servers[s->primary.server].name,
                s->backup.server == NO_SERVER ? "none" : m->servers[s->backup.server].name,
                (const char *[]){"", " (filed)", " (outdated)"}[s->backup_state]);
    }
}

static bool swap_now(uint64_t revision, reader value)
{
    if (revision != kept.revision)
        return false;
    kept.revision++;
    kept.value.len = 0;
    put_bytes(&kept.value, value.data, value.len);
    slot_map m;
    if (sim_verbose && register_peek(&m))
        say_map(&m);
    return true;
}

typedef struct late_swap {
    uint64_t revision;
    writer value;
} late_swap;

static void *swap_late(void *arg)
{
    late_swap *s = arg;
    fiber_sleep(any_scale(&sim_dice, 1000, 8 * PATIENCE_US));
    if (swap_now(s->revision, (reader){s->value.data, s->value.len}))
        census_note("replicas", "a write to the map lands after its sender has given up");
    writer_fini(&s->value);
    free(s);
    return NULL;
}

/* One that does not get through may have been only held up. */
static gkv_status swap_map(void *self, const char *job, uint64_t revision, reader value, fault *err)
{
    (void)self, (void)job;
    bool was_alive = !process_self()->killed;
    if (!passes(process_self(), &register_process)) {
        late_swap *s = was_alive && one_in(&sim_dice, 2) ? calloc(1, sizeof *s) : NULL;
        if (s) {
            s->revision = revision;
            put_bytes(&s->value, value.data, value.len);
            fiber_start(&register_process, swap_late, s);
        }
        return time_out(err);
    }
    bool has_written = swap_now(revision, value);
    if (!passes(&register_process, process_self()))
        return time_out(err);
    return has_written ? GKV_OK : fault_set(err, GKV_E_BUSY, "the map has changed");
}

registry register_client(void)
{
    return (registry){read_map, swap_map};
}

bool register_peek(slot_map *out)
{
    fault why;
    if (kept.revision)
        REQUIRE(get_slot_map(&(reader){kept.value.data, kept.value.len}, out, &why) == GKV_OK, "%s",
                why.message);
    return kept.revision && !out->dropped;
}

void register_put(slot_map *m)
{
    writer value = {0};
    m->epoch++;
    slot_map_tidy(m);
    put_slot_map(&value, m, true);
    swap_now(kept.revision, (reader){value.data, value.len});
    writer_fini(&value);
}
