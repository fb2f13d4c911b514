/* Runs the script to its end, starting it again for as long as it fails. */
#include "tests/sim/replicas/register.h"
#include "tests/sim/shadow.h"
#include "tests/sim/world.h"

#include <stdio.h>
#include <string.h>

#define LIMIT_S 240
#define WATCH_US 20000

static void cast(attempt *t, actor *a, uint32_t index, const char *role)
{
    *a = (actor){.attempt = t, .index = index, .dice = {roll(&t->world->dice)}, .rank = -1};
    a->process.machine = t->world->housing.machines[index];
    a->process.obstacle = t->world->housing.obstacles[index];
    snprintf(a->process.name, sizeof a->process.name, "%s%u-%u", role, index, t->index);
}

static void start(actor *a, void *(*body)(void *))
{
    a->fiber = fiber_start(&a->process, body, a);
}

/* Those who come once the run has begun. */
static void *send_latecomers(void *arg)
{
    attempt *t = arg;
    const plan *p = &t->world->plan;
    dice *d = &t->world->dice;
    while (!t->begun && !t->over)
        fiber_wait(t, NEVER_US);
    if (p->servers > 0 && !t->over && one_in(d, 2))
        start(&t->observer, observer_main);
    for (uint32_t i = p->ranks; p->elastic && i < p->ranks + 2 && one_in(d, 2); i++) {
        fiber_sleep(any_scale(d, 8, 64 * p->weather.latency_us));
        if (!t->over)
            start(&t->actors[i], trainer_main);
    }
    return NULL;
}

/* A launcher can wait neither for a frozen rank nor for a newcomer that nobody lets in. */
static bool is_at_work(const actor *a)
{
    bool outside = a->index >= a->attempt->world->plan.ranks && !a->opened;
    return a->fiber && !fiber_ended(a->fiber) && !outside && !(a->process.frozen && a->troubled);
}

static bool has_work(const attempt *t)
{
    for (const actor *a = t->actors; a < t->actors + MAX_ACTORS; a++)
        if (is_at_work(a))
            return true;
    return false;
}

static void run_attempt(attempt *t)
{
    world *w = t->world;
    sim_say("ATTEMPT %u%s", t->index, t->replaces ? ", afresh" : "");
    if (t->index > 0)
        census_note("membership", "the ranks are started again");
    if (t->index == 0 || one_in(&w->dice, 2))
        w->housing = plan_housing(&w->plan, &w->dice);
    servers_start(&w->cluster);
    cast(t, &t->observer, 0, "obs");
    for (uint32_t i = 0; i < MAX_ACTORS; i++) {
        cast(t, &t->actors[i], i, "w");
        if (i < w->plan.ranks)
            start(&t->actors[i], trainer_main);
    }
    fiber_start(process_self(), send_latecomers, t);
    t->waits_at = UINT32_MAX;
    fiber *ordeals = w->plan.replicas ? ordeals_start(t) : NULL;
    if (!ordeals)
        mishaps_start(t);
    while (has_work(t))
        fiber_wait(t, sim_now_us + WATCH_US);
    t->over = true;
    shadows_forget_promises();
    fibers_wake(t);
    for (actor *a = t->actors; ordeals && a < t->actors + w->plan.ranks; a++)
        if (!a->opened) /* or it might do so while the ordeals end */
            actor_kill(a);
    if (ordeals)
        fiber_join(ordeals);

    /* One that is left over, or its request to join, would pass for a rank of the next attempt. */
    bool all_opened = true;
    /* So might a rank that regroups. In allreduce mode it would hold its directory's lock. */
    bool must_clear = w->plan.servers == 0 ? w->plan.durable : w->plan.elastic && w->plan.drains;
    process_kill(&t->observer.process);
    for (actor *a = t->actors; a < t->actors + MAX_ACTORS; a++) {
        all_opened &= !a->fiber || a->opened;
        if (!a->opened || must_clear)
            actor_kill(a);
    }
    /* A slot that has just changed hands waits longer for those that it knew. */
    uint32_t forgetting_us = (ordeals ? 6 : 2) * TIMEOUT_US;
    fiber_sleep(all_opened && !must_clear ? any_scale(&w->dice, 100, TIMEOUT_US) : forgetting_us);
}

static bool has_status(const attempt *t, gkv_status status)
{
    for (const actor *a = t->actors; a < t->actors + MAX_ACTORS; a++)
        if (a->status == status && (status != GKV_OK || a->finished))
            return true;
    return false;
}

static void await_stragglers(world *w)
{
    for (attempt *t = w->attempts; t < w->attempts + MAX_ATTEMPTS; t++) {
        if (t->observer.fiber)
            fiber_join(t->observer.fiber);
        for (actor *a = t->actors; a < t->actors + MAX_ACTORS; a++)
            if (a->fiber)
                fiber_join(a->fiber);
    }
}

/* Once the job is dropped, nothing may stay reserved for it. */
static void drop_job(attempt *t)
{
    world *w = t->world;
    servers_start(&w->cluster);
    gkv *kv;
    REQUIRE(actor_open(&t->observer, "role=observer", &kv) == GKV_OK, "%s", gkv_error());
    if (!w->plan.elastic && !attempt_is_harmed(t))
        observe_outcome(&t->observer, kv);
    for (int tries = 0; gkv_drop(kv) == GKV_E_BUSY; tries++) {
        REQUIRE(tries < (w->plan.replicas ? 8 : 2), "the run outlives its ranks");
        fiber_sleep(TIMEOUT_US);
    }
    gkv_close(kv);
    fiber_sleep(w->plan.replicas ? 2 * TIMEOUT_US : 0); /* until all have read the map */
    REQUIRE(servers_reserved_bytes(&w->cluster) == 0, "the dropped job still reserves memory");
}

static void restart_some_servers(world *w)
{
    for (uint32_t i = 0; w->plan.durable && i < w->plan.servers; i++) {
        if (one_in(&w->dice, 6))
            server_stop(&w->cluster, i);
        else if (one_in(&w->dice, 6))
            server_kill(&w->cluster, i);
    }
}

static void *launcher_main(void *arg)
{
    world *w = arg;
    attempt *t = w->attempts;
    for (;; t++) {
        t->world = w;
        t->index = (uint32_t)(t - w->attempts);
        t->replaces =
            t->index > 0 && (has_status(t - 1, GKV_E_DATA) || (t[-1].replaces && !t[-1].opened));
        run_attempt(t);
        bool again =
            !has_status(t, GKV_OK) || (t->index == 0 && one_in(&w->dice, w->plan.durable ? 3 : 8));
        if (!again)
            break;
        REQUIRE(t->index + 1 < MAX_ATTEMPTS, "the job never gets through");
        restart_some_servers(w);
    }
    await_stragglers(w);
    if (w->plan.servers > 0)
        drop_job(t);
    cluster_finish(&w->cluster);
    return NULL;
}

void simulate_training(uint64_t seed, play kind)
{
    static world w;
    memset(&w, 0, sizeof w);
    w.dice = dice_for(seed, 2);
    plan_make(&w.plan, seed, kind);
    w.cluster = (cluster){w.plan.servers, w.plan.durable, &w.dice};
    w.cluster.has_register = w.plan.replicas > 0;
    memcpy(w.cluster.lanes, w.plan.lanes, sizeof w.plan.lanes);
    memcpy(w.cluster.machines, w.plan.server_machines, sizeof w.cluster.machines);
    census_note("mode", w.plan.replicas       ? "servers, with a map"
                        : w.plan.ring         ? "allreduce, ring"
                        : w.plan.hybrid       ? (w.plan.rooted ? "hybrid, with a root" : "hybrid")
                        : w.plan.servers == 0 ? "allreduce, direct"
                        : w.plan.elastic      ? "servers, on_loss=continue"
                                              : "servers, on_loss=fail");
    register_start(w.plan.weather.latency_us);
    play_run(seed, w.plan.weather, w.plan.disk_latency_us, LIMIT_S, launcher_main, &w);
    register_finish();
}
