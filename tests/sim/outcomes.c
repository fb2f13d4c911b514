/* A call fails only for a cause, soon after it, and names who was lost. */
#include "schema/placement.h"
#include "tests/sim/batch.h"

#include <stdio.h>
#include <string.h>

#define MOST_DELAY_US (2 * TIMEOUT_US)

/* Whether a server that is still there has seen a round of the key. */
static bool update_survives(const actor *a, uint32_t k)
{
    const world *w = a->attempt->world;
    const key_plan *key = &w->plan.keys[k];
    bool pushed = false, survives = false;
    for (uint32_t at = 0; at < a->acked[k]; at++)
        pushed |= w->plan.steps[at].kind == STEP_ROUND && a->attempt->deeds[at][k][a->index].made;
    for (uint32_t i = 0; i < w->plan.servers; i++)
        survives |= !(w->cluster.wiped >> i & 1) &&
                    place_at(&(seat){i, w->plan.servers, 0, 1}, key_id(key_name(a->attempt, k)),
                             key->spec.len, &(span){0});
    return pushed && survives && !w->plan.replicas;
}

/* Whether the attempt surely left a key that the next must either resume or refuse to do without.
 */
static bool leaves_keys(const attempt *t)
{
    const plan *p = &t->world->plan;
    uint32_t lasting = p->steps[0].keys;
    for (const step *s = p->steps; s < p->steps + p->step_count; s++)
        lasting &= s->kind == STEP_DELETE ? ~s->keys : ~0U;
    for (const actor *a = t->actors; a < t->actors + MAX_ACTORS; a++)
        EACH_BIT (k, lasting)
            if (t->world->cluster.wiped ? update_survives(a, k) : a->acked[k] > 0)
                return true;
    return false;
}

void judge_opening(actor *a, bool resumed)
{
    attempt *t = a->attempt;
    world *w = t->world;
    a->opened = true;
    if (t->opened || t->over)
        return;
    const attempt *last = w->plan.servers > 0 && !t->replaces ? w->last_opened : NULL;
    REQUIRE(resumed || !last || !leaves_keys(last), "the job has lost its keys");
    t->opened = true;
    w->acked = t->replaces ? (bookmark){0} : w->acked;
    t->parent = resumed ? last : NULL;
    t->parent_step = MAX_STEPS;
    w->last_opened = t;
    if (!attempt_is_harmed(t))
        w->cluster.wiped = 0;
}

void judge_arrival(const actor *a)
{
    attempt *t = a->attempt;
    const plan *p = &t->world->plan;
    for (uint32_t k = 0; k < p->key_count; k++) {
        uint32_t at = a->acked[k], *queued = &t->queued[a->step][k];
        while (at < a->step && !(p->steps[at].kind == STEP_ROUND && t->deeds[at][k][a->index].made))
            at++;
        if (at < a->step)
            *queued = (uint32_t)max_u64(*queued, a->step - 1 - at);
    }
}

void judge_barrier(const actor *a)
{
    const attempt *t = a->attempt;
    for (const actor *other = t->actors; other < t->actors + t->world->plan.ranks; other++)
        REQUIRE(other->step >= a->step || may_be_left_out(other),
                "it passes the barrier of step %u without %s", a->step, other->process.name);
    judge_rounds_before_barrier(a);
}

static bool names(const attempt *t, const process *p, const char *message)
{
    for (const actor *a = t->actors; a < t->actors + MAX_ACTORS; a++) {
        char rank[16];
        snprintf(rank, sizeof rank, "rank %u", a->index);
        if (p == &a->process && strstr(message, rank))
            return true;
    }
    return p && strstr(message, p->name);
}

static bool names_victim(const mishap *m, const char *message)
{
    /* To one who was cut off from everybody, it is the others who have fallen silent. */
    if (m->kind == MISHAP_CUT && !m->other && strstr(message, "(timeout)"))
        return true;
    return names(m->attempt, m->victim, message) || names(m->attempt, m->other, message);
}

static bool is_of_dialling(const char *message)
{
    return strstr(message, "cannot connect");
}

/* A rank that is still dialling may find another gone before it hears why. */
static bool missed_a_failed_rank(const actor *a, const char *message)
{
    const attempt *t = a->attempt;
    for (const actor *other = t->actors; other < t->actors + MAX_ACTORS; other++)
        if (other->status != GKV_OK && other != a && strstr(message, other->process.name))
            return !a->opened && is_of_dialling(message);
    return false;
}

/* Whether it explains that another rank's call fails. */
static bool explains(const mishap *m, const actor *a, gkv_status status, const char *message)
{
    /* Ranks that wait to begin know only who is not there. */
    if (!a->opened && status == GKV_E_TIMEOUT)
        return true;
    /* A rank that is cut off while it creates a key may first hear that the key is gone. */
    const plan *p = &a->attempt->world->plan;
    if (m->kind == MISHAP_STORM && status == GKV_E_NOT_FOUND)
        return p->elastic && a->step < p->step_count && p->steps[a->step].kind == STEP_INIT;
    if (m->kind == MISHAP_STORM)
        return status == GKV_E_LOST || status == GKV_E_ABORTED || status == GKV_E_TIMEOUT;
    /* A rank's loss can fall together with a server's. */
    if (p->replicas &&
        (strstr(message, "and so was a rank") || strstr(message, "no longer knows this client")))
        return true;
    bool survivable = p->elastic && m->actor && m->kind != MISHAP_ABORT;
    return !survivable &&
           (status == GKV_E_LOST || status == GKV_E_ABORTED || is_of_dialling(message)) &&
           names_victim(m, message);
}

void judge_failure(actor *a, gkv_status status, const char *message, uint64_t began_us)
{
    const attempt *t = a->attempt;
    if (a->status != GKV_OK)
        return;
    a->status = status;
    sim_say("%s: %s", gkv_status_name(status), message);
    REQUIRE(status != GKV_E_PROTOCOL, "%s", message);
    bool newcomer = a->index >= t->world->plan.ranks;
    if (a->troubled || a->process.killed || (!a->opened && newcomer && status == GKV_E_TIMEOUT) ||
        (!a->opened && status == GKV_E_DATA && t->world->cluster.wiped && !t->world->acked.step))
        return;
    bool explained = missed_a_failed_rank(a, message);
    for (const mishap *m = t->mishaps; m < t->mishaps + t->mishap_count; m++) {
        explained |= m->harmful && m->struck_us && explains(m, a, status, message);
        /* While a server is frozen, it notices nobody's silence. */
        began_us = max_u64(began_us, max_u64(m->struck_us, m->actor ? 0 : m->thawed_us));
    }
    census_note("judged", "a survivor's error");
    REQUIRE(explained, "no mishap explains %s: %s", gkv_status_name(status), message);
    /* Until a connection is made, a deadline of its own applies. */
    REQUIRE(!a->opened || is_of_dialling(message) || t->world->plan.replicas ||
                sim_now_us - began_us <= MOST_DELAY_US,
            "only now: %s", message);
}
