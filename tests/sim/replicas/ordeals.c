/* What happens to the servers of a job that has a map.
 *
 * An *ordeal* begins when every slot is in place, and the ranks wait for that at one of their
 * steps. No run may fail of it. A *storm* cuts any links at any time, and may end the run. */
#include "tests/sim/os/disk.h"
#include "tests/sim/replicas/register.h"
#include "tests/sim/world.h"

#include <stdio.h>

#define SETTLING_US (30 * (uint64_t)SECOND_US)
#define MOST_STORM_CUTS 6

static void note(const char *what, const process *p)
{
    play_note_mishap("replicas", p, what);
}

static bool is_settled(void)
{
    slot_map m;
    if (!register_peek(&m))
        return false;
    for (uint32_t i = 0; i < m.slot_count; i++)
        if (!slot_is_in_place(&m.slots[i]))
            return false;
    return true;
}

/* Waits for a rank to reach the step at which it is held, and then for the slots. The map may still
 * name a backup that a moment ago was lost. */
static void await_settling(attempt *t)
{
    while (!(t->opened && t->furthest_step >= t->waits_at) && !t->over)
        fiber_wait(t, NEVER_US);
    uint64_t deadline_us = sim_now_us + SETTLING_US;
    do {
        REQUIRE(sim_now_us < deadline_us, "the slots never get where they are wanted");
        fiber_sleep(TIMEOUT_US / 20);
    } while (!t->over && !(is_settled() && cluster_is_calm(&t->world->cluster)));
}

static void change_servers(cluster *c, uint32_t index)
{
    slot_map m;
    char name[16];
    snprintf(name, sizeof name, "srv%u:1", index);
    if (!register_peek(&m))
        return;
    bool adds = slot_map_find(&m, name) == NO_SERVER;
    if ((adds ? slot_map_add : slot_map_remove)(&m, name, &(fault){0}) != GKV_OK)
        return;
    note(adds ? "a server is added" : "a server is removed", server_process(c, index));
    register_put(&m);
}

static void restart(world *w, uint32_t index, bool gracefully)
{
    cluster *c = &w->cluster;
    uint32_t wiped = c->wiped;
    note(gracefully ? "a server hands over and stops" : "a server is killed",
         server_process(c, index));
    (gracefully ? server_stop : server_kill)(c, index);
    server_await_end(c, index);
    if (!gracefully && one_in(&w->dice, 3))
        disk_remove(server_directory(c, index));
    c->wiped = wiped;
    fiber_sleep(any_scale(&w->dice, 100, 2 * TIMEOUT_US));
    server_start(c, index);
}

static void isolate(world *w, process *p)
{
    bool freezes = p != &register_process && one_in(&w->dice, 2);
    note(freezes                  ? "a server freezes"
         : p == &register_process ? "etcd is down"
                                  : "a server is cut off",
         p);
    if (freezes)
        p->frozen = true;
    else
        network_cut(p, NULL);
    fiber_sleep(between(&w->dice, 1000, 3 * TIMEOUT_US));
    p->frozen = false;
    network_mend(p, NULL);
}

static void strike(world *w)
{
    uint32_t index = below(&w->dice, w->cluster.size), choice = below(&w->dice, 10);
    if (w->plan.replicas == 1 || choice < 2)
        change_servers(&w->cluster, index);
    else if (choice < 7)
        restart(w, index, choice == 2);
    else
        isolate(w, choice == 7 ? &register_process : server_process(&w->cluster, index));
}

static void hold_ordeals(attempt *t)
{
    world *w = t->world;
    dice *d = &w->dice;
    uint32_t step_us = 32 * w->plan.weather.latency_us + 1000;
    while (t->waits_at < w->plan.step_count && !t->over) {
        await_settling(t);
        t->waits_at += between(d, 1, 4);
        fibers_wake(t);
        if (one_in(d, 2))
            fiber_wait(&t->actors[below(d, w->plan.ranks)].process.sends_bulk,
                       sim_now_us + step_us);
        else
            fiber_sleep(any_scale(d, 8, step_us));
        if (!t->over)
            strike(w);
    }
}

/* Servers are drawn most often. */
static process *anyone(attempt *t)
{
    world *w = t->world;
    uint32_t choice = below(&w->dice, 6);
    return choice == 0   ? &register_process
           : choice == 1 ? &t->actors[below(&w->dice, w->plan.ranks)].process
                         : server_process(&w->cluster, below(&w->dice, w->cluster.size));
}

static void raise_storm(attempt *t, mishap *m)
{
    world *w = t->world;
    dice *d = &w->dice;
    const process *cuts[MOST_STORM_CUTS][2] = {0};
    await_settling(t);
    m->struck_us = t->over ? 0 : sim_now_us;
    census_note("replicas", "a storm");
    for (uint32_t left = between(d, 2, 16); left > 0 && !t->over; left--) {
        const process **cut = cuts[below(d, MOST_STORM_CUTS)];
        network_mend_from(cut[0], cut[1]);
        cut[0] = anyone(t);
        cut[1] = anyone(t);
        sim_say("MISHAP: nothing gets from %s to %s", cut[0]->name, cut[1]->name);
        network_cut_from(cut[0], cut[1]);
        if (one_in(d, 8))
            change_servers(&w->cluster, below(d, w->cluster.size));
        t->waits_at += one_in(d, 2);
        fibers_wake(t);
        fiber_sleep(any_scale(d, 100, TIMEOUT_US));
    }
    for (size_t i = 0; i < MOST_STORM_CUTS; i++)
        network_mend_from(cuts[i][0], cuts[i][1]);
    sim_say("the storm is over");
}

static void *ordeals_main(void *arg)
{
    attempt *t = arg;
    if (t->storm)
        raise_storm(t, t->storm);
    else
        hold_ordeals(t);
    t->waits_at = UINT32_MAX;
    fibers_wake(t);
    return NULL;
}

fiber *ordeals_start(attempt *t)
{
    dice *d = &t->world->dice;
    t->waits_at = below(d, t->world->plan.step_count / 2 + 1);
    if (t->index == 0 && one_in(d, 3)) {
        t->mishap_count = 1;
        t->storm = t->mishaps;
        *t->storm = (mishap){t, MISHAP_STORM, .harmful = true};
    } else if (one_in(d, 3)) {
        mishaps_start(t);
    }
    return fiber_start(process_self(), ordeals_main, t);
}
