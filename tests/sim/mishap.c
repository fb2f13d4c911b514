/* What goes wrong in an attempt. */
#include "tests/sim/world.h"

bool attempt_is_harmed(const attempt *t)
{
    for (const mishap *m = t->mishaps; m < t->mishaps + t->mishap_count; m++)
        if (m->harmful && m->struck_us)
            return true;
    return false;
}

bool attempt_has_met(const attempt *t, mishap_kind kind)
{
    for (const mishap *m = t->mishaps; m < t->mishaps + t->mishap_count; m++)
        if (m->kind == kind && m->struck_us)
            return true;
    return false;
}

bool may_be_left_out(const actor *a)
{
    const attempt *t = a->attempt;
    bool troubled = a->troubled;
    /* Without a server, or after an abort, the ranks go one by one. */
    for (const mishap *m = t->mishaps; m < t->mishaps + t->mishap_count; m++)
        troubled |= m->harmful && m->struck_us && (!m->actor || m->kind == MISHAP_ABORT);
    /* So they do when one slot has ended the run, for want of a lost rank's values. */
    troubled |= t->world->plan.replicas && a->status != GKV_OK;
    return troubled && t->world->plan.elastic;
}

void mishap_strikes(mishap *m)
{
    static const char *const verbs[] = {"is killed",    "freezes", "is cut off", "is stopped",
                                        "cannot write", "aborts",  "abandons",   "closes early"};
    m->struck_us = sim_now_us;
    bool brief = !m->harmful && m->kind != MISHAP_DISK;
    census_note(m->actor ? "a rank" : "a server", brief ? "has a hiccup" : verbs[m->kind]);
    if (m->actor)
        m->actor->troubled |= m->harmful;
    sim_say("MISHAP: %s %s%s%s%s", m->victim->name, verbs[m->kind], m->other ? " from " : "",
            m->other ? m->other->name : "", brief ? " briefly" : "");
}

static void choose_victim(mishap *m, dice *d)
{
    attempt *t = m->attempt;
    const plan *p = &t->world->plan;
    m->server = below(d, max_u64(p->servers, 1));
    process *server =
        p->servers && !p->replicas ? server_process(&t->world->cluster, m->server) : NULL;
    if (server && (m->kind == MISHAP_STOP || m->kind == MISHAP_DISK ||
                   (m->kind <= MISHAP_CUT && one_in(d, p->elastic ? 6 : 3)))) {
        m->victim = server;
        return;
    }
    do
        m->actor = &t->actors[below(d, MAX_ACTORS)];
    while (!m->actor->fiber);
    m->victim = &m->actor->process;
    if (m->kind == MISHAP_CUT && one_in(d, 2))
        m->other = server && (p->elastic || one_in(d, 2)) ? server
                                                          : &t->actors[below(d, p->ranks)].process;
    if (m->other && m->other != m->victim && m->other->machine && m->other != server &&
        m->other->machine == m->victim->machine)
        census_note("a rank", "is to be cut off from one of its machine");
}

/* Lasts for a moment, for about as long as the timeout, or for the rest of the attempt. */
static void last(mishap *m, dice *d)
{
    uint64_t until_us = sim_now_us + (m->harmful ? between(d, TIMEOUT_US / 2, 2 * TIMEOUT_US)
                                                 : any_scale(d, 1000, TIMEOUT_US / 4));
    if (m->harmful && one_in(d, 2))
        until_us = NEVER_US;
    while (sim_now_us < until_us && !m->attempt->over)
        fiber_wait(m->attempt, until_us);
    /* A rank may come back in the middle of the next run. */
    if (m->actor && m->attempt->over)
        fiber_sleep(any_scale(d, 100, TIMEOUT_US / 4));
    sim_say("%s is back", m->victim->name);
}

static void *mishap_main(void *arg)
{
    mishap *m = arg;
    attempt *t = m->attempt;
    world *w = t->world;
    dice *d = &w->dice;
    uint32_t step_us = 16 * w->plan.weather.latency_us + 1000;
    while (m->step > 0 && !(t->opened && t->furthest_step + 1 >= m->step) && !t->over)
        fiber_wait(t, NEVER_US);
    fiber_sleep(any_scale(d, 8, one_in(d, 2) ? step_us : 4 * step_us));
    if (t->over || (m->kind == MISHAP_DISK && !t->opened))
        return NULL;
    choose_victim(m, d);
    if (m->kind >= MISHAP_ABORT) {
        m->actor->orders = m;
        return NULL;
    }
    if (m->actor && one_in(d, 3))
        fiber_wait(&m->victim->sends_bulk, sim_now_us + 16 * step_us);
    if (t->over || m->victim->frozen || m->victim->killed)
        return NULL;
    mishap_strikes(m);
    if (m->kind == MISHAP_STOP && !m->actor) {
        server_stop(&w->cluster, m->server);
    } else if (m->kind == MISHAP_KILL && !m->actor) {
        server_kill(&w->cluster, m->server);
    } else if (m->kind == MISHAP_KILL || m->kind == MISHAP_STOP) {
        actor_kill(m->actor);
    } else if (m->kind == MISHAP_DISK) {
        m->victim->disk_fails = w->cluster.disk_has_failed = true;
        last(m, d);
        m->victim->disk_fails = false;
    } else if (m->kind == MISHAP_FREEZE) {
        m->victim->frozen = true;
        last(m, d);
        m->victim->frozen = false;
        m->thawed_us = sim_now_us;
    } else {
        network_cut(m->victim, m->other);
        last(m, d);
        network_mend(m->victim, m->other);
    }
    return NULL;
}

void mishaps_start(attempt *t)
{
    static const mishap_kind kinds[] = {MISHAP_KILL,    MISHAP_KILL, MISHAP_KILL, MISHAP_FREEZE,
                                        MISHAP_FREEZE,  MISHAP_CUT,  MISHAP_CUT,  MISHAP_CUT,
                                        MISHAP_KILL,    MISHAP_STOP, MISHAP_DISK, MISHAP_ABORT,
                                        MISHAP_ABANDON, MISHAP_CLOSE};
    dice *d = &t->world->dice;
    t->mishap_count = t->index == 0 || (t->index == 1 && one_in(d, 3)) ? below(d, 3) : 0;
    for (mishap *m = t->mishaps; m < t->mishaps + t->mishap_count; m++) {
        *m = (mishap){t, PICK(d, kinds)};
        m->step = below(d, t->world->plan.step_count + 2);
        bool may_be_brief = m->kind == MISHAP_FREEZE || m->kind == MISHAP_CUT;
        m->harmful = may_be_brief ? !one_in(d, 4) : m->kind != MISHAP_DISK;
        fiber_start(process_self(), mishap_main, m);
    }
}
