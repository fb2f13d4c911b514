/* Every contribution counts once or not at all, and no read is torn.
 *
 * The oracle replays a key's record. Where a failure leaves it open whether something took effect,
 * it follows both ways, and each chunk or row that was read must match one of the outcomes. */
#include "base/hash.h"
#include "schema/placement.h"
#include "tests/sim/oracle.h"
#include "tests/sim/shadow.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* With many ranks lost at once, the ways multiply at each step. Such a read goes unjudged. */
#define MOST_WAYS 2000

typedef struct search {
    const plan *plan;
    uint32_t key;
    gkv_tensor tensor;
    uint64_t first;
    bool any_bytes;

    /* The attempts that led here, oldest first, and the step before which each one's part ends. */
    const attempt *line[MAX_ATTEMPTS];
    uint32_t ends[MAX_ATTEMPTS];
    size_t depth;

    bool forked; /* there was more than one way */
    bool exists;
    uint64_t version;
    uint32_t ways;
    uint64_t unmatched;
    bool matched[MAX_UNITS];
} search;

static uint64_t count_units(const key_plan *k, gkv_tensor t)
{
    return ceil_div(t.len, k->unit);
}

static void compare(search *s, const model *m)
{
    const key_plan *k = &s->plan->keys[s->key];
    s->ways++;
    s->exists |= m->exists;
    s->version = m->version;
    for (uint64_t u = 0; m->exists && u < count_units(k, s->tensor); u++) {
        if (!s->matched[u] &&
            (s->any_bytes || unit_matches(k, s->tensor, u, &m->value, s->first))) {
            s->matched[u] = true;
            s->unmatched--;
        }
    }
}

static bool is_settled(const search *s)
{
    return (s->exists && s->unmatched == 0) || s->ways >= MOST_WAYS;
}

/* The actors whose deeds a step needs before anything of it can take effect. */
static uint32_t needed_actors(const attempt *t, const step *s)
{
    const plan *p = &t->world->plan;
    if (p->elastic || (s->kind != STEP_ROUND && s->kind != STEP_INIT))
        return 0;
    return s->kind == STEP_INIT ? !t->actors[0].closing : ((1U << p->ranks) - 1) & ~s->drained;
}

static void take_step(const search *s, const deed *all, uint32_t at, uint32_t actors, model *m)
{
    const deed *sorted[MAX_ACTORS];
    size_t count = 0;
    EACH_BIT (i, actors) {
        size_t place = count++;
        for (; place > 0 && sorted[place - 1]->rank > all[i].rank; place--)
            sorted[place] = sorted[place - 1];
        sorted[place] = &all[i];
    }
    model_apply(m, &s->plan->keys[s->key], &s->plan->steps[at], sorted, count);
}

static void follow(search *s, size_t level, uint32_t at, uint32_t dropped, model m);

/* The run failed before this step reached the chunk, but it may have reached others of the part. */
static void follow_failure(search *s, size_t level, model m)
{
    s->forked = true;
    follow(s, level + 1, 0, 0, m);
    m.steps++;
    if (s->plan->keys[s->key].spec.optimizer == OPTIMIZER_ADAM)
        follow(s, level + 1, 0, 0, m);
}

/* `dropped` are the actors that the chunk's shard has given up. */
static void follow(search *s, size_t level, uint32_t at, uint32_t dropped, model m)
{
    if (is_settled(s))
        return;
    for (; level < s->depth; level++, at = dropped = 0) {
        const attempt *t = s->line[level];
        for (; at < s->ends[level]; at++) {
            const step *next = &s->plan->steps[at];
            const deed *deeds = t->deeds[at][s->key];
            uint32_t made = 0, acked = 0, doubtful = 0;
            for (uint32_t i = 0; i < MAX_ACTORS; i++) {
                const actor *a = &t->actors[i];
                made |= (uint32_t)deeds[i].made << i;
                acked |= (uint32_t)(a->acked[s->key] > at) << i;
                doubtful |= (uint32_t)may_be_left_out(a) << i;
            }
            if (!made)
                continue;
            if (!acked && s->ends[level] == MAX_STEPS)
                follow_failure(s, level, m);
            if (needed_actors(t, next) & ~made)
                continue;
            doubtful &= made & ~acked & ~dropped;
            s->forked |= doubtful != 0;
            for (uint32_t kept = doubtful; kept; kept = (kept - 1) & doubtful) {
                uint32_t gone = dropped | (doubtful & ~kept);
                model other = m;
                take_step(s, deeds, at, made & ~gone, &other);
                follow(s, level, at + 1, gone, other);
                if (is_settled(s))
                    return;
            }
            dropped |= doubtful;
            take_step(s, deeds, at, made & ~dropped, &m);
        }
    }
    compare(s, &m);
}

/* Returns the first unit that cannot have come about by the end of the step, or -1. */
static int64_t search_history(search *s, const attempt *t, const reading *r, uint32_t at)
{
    *s = (search){&t->world->plan, r->key, r->tensor, r->first};
    s->any_bytes = s->plan->keys[r->key].lossy && !r->with_residuals;
    uint64_t units = s->unmatched = count_units(&s->plan->keys[r->key], r->tensor);
    for (const attempt *each = t; each; each = each->parent)
        s->depth++;
    uint32_t end = at + 1;
    for (size_t i = s->depth; i-- > 0; end = t->parent_step, t = t->parent) {
        s->line[i] = t;
        s->ends[i] = end;
    }
    follow(s, 0, 0, 0, (model){0});
    if (s->ways >= MOST_WAYS) {
        census_note("not judged", "a read with too many possible histories");
        return -1;
    }
    for (uint64_t u = 0; u < units; u++)
        if (!s->matched[u])
            return (int64_t)u;
    return s->exists ? -1 : 0;
}

/* ---- Async keys ---- */

void tally_pattern(const actor *a, pattern *out)
{
    for (size_t i = 0; i < PERIOD; i++)
        memcpy(&out->f64[i], &(uint64_t){(uint64_t)1 << 8 * a->index}, sizeof(uint64_t));
}

static uint32_t count_pushes(const attempt *t, uint32_t k, uint32_t index, uint32_t end)
{
    uint32_t count = 0;
    for (uint32_t at = 0; at < end; at++)
        count += t->world->plan.steps[at].kind == STEP_ROUND && t->deeds[at][k][index].made;
    return count;
}

tally tally_acked(const attempt *t, uint32_t k)
{
    tally least;
    for (uint32_t i = 0; i < MAX_ACTORS; i++)
        least.pushes[i] = count_pushes(t, k, i, t->actors[i].acked[k]);
    return least;
}

static void judge_tally(const actor *a, const reading *r)
{
    const attempt *t = a->attempt;
    const plan *p = &t->world->plan;
    const key_plan *k = &p->keys[r->key];
    int64_t own = count_pushes(t, r->key, a->index, r->step + 1);
    bool bounded = k->spec.staleness != STALENESS_UNBOUNDED && !p->drains && !attempt_is_harmed(t);
    for (uint64_t c = 0; c < count_units(k, r->tensor); c++) {
        const uint8_t *counts = (const uint8_t *)r->tensor.data + c * CODEC_CHUNK_ELEMS * 8;
        pattern alike;
        for (size_t i = 0; i < PERIOD; i++)
            memcpy(&alike.f64[i], counts, 8);
        REQUIRE(unit_matches(k, r->tensor, c, &alike, 0), "chunk %" PRIu64 " of '%s' is torn", c,
                k->name);
        for (uint32_t i = 0; i < MAX_ACTORS; i++) {
            int64_t least = r->floor.pushes[i], most = count_pushes(t, r->key, i, p->step_count);
            if (i == a->index)
                least = most = own;
            else if (bounded && i < p->ranks && own - k->spec.staleness > least)
                least = own - k->spec.staleness;
            REQUIRE(counts[i] >= least && counts[i] <= most,
                    "chunk %" PRIu64 " of '%s' counts %u pushes of actor %u, not %" PRId64
                    " to %" PRId64,
                    c, k->name, counts[i], i, least, most);
        }
    }
}

/* ---- Sync keys ---- */

/* If so, a new key takes another rank's value. */
static bool lacks_rank_0(const attempt *t, uint32_t index)
{
    for (const mishap *m = t->mishaps; m < t->mishaps + t->mishap_count; m++)
        if (m->kind == MISHAP_CLOSE && m->actor && m->actor->rank == 0 && m->actor->step <= index)
            return true;
    return false;
}

static void judge_agreement(attempt *t, const reading *r)
{
    uint64_t digest = hash_bytes(r->tensor.data, r->tensor.len * dtype_size(r->tensor.dtype), 0);
    uint64_t *agreed = &t->digests[r->step][r->key];
    REQUIRE(*agreed == 0 || *agreed == digest, "ranks get different bytes of '%s' after step %u",
            t->world->plan.keys[r->key].name, r->step);
    *agreed = digest;

    /* With rank order and the codecs' residuals restored, even lossy keys repeat themselves. */
    const plan *p = &t->world->plan;
    for (const attempt *old = t; old->parent_step < MAX_STEPS && p->deterministic && !p->elastic;) {
        old = old->parent;
        uint64_t before = old->digests[r->step][r->key];
        bool comparable = before && !lacks_rank_0(old, r->step) && !lacks_rank_0(t, r->step);
        REQUIRE(!comparable || before == digest, "'%s' after step %u differs from attempt %u",
                p->keys[r->key].name, r->step, old->index);
    }
}

static void judge_skips(const attempt *t, const reading *r)
{
    uint32_t expected = 0, told = 0;
    for (const deed *d = t->deeds[r->step][r->key], *end = d + MAX_ACTORS; d < end; d++)
        expected |= (uint32_t)d->skips << d->rank;
    for (size_t i = 0; i < r->result.skipped_count; i++)
        told |= 1U << r->result.skipped[i];
    REQUIRE(told == expected, "ranks 0x%x skip step %u of '%s', but the result names 0x%x",
            expected, r->step, t->world->plan.keys[r->key].name, told);
}

static void judge_blocks(const attempt *t, const reading *r)
{
    const plan *p = &t->world->plan;
    const key_plan *k = &p->keys[r->key];
    for (uint32_t rank = 0; rank < p->ranks; rank++) {
        gkv_tensor block = block_of(r->tensor, rank, p->ranks);
        pattern given;
        pattern_make(k, t->deeds[r->step][r->key][rank].values[0], &given);
        for (uint64_t u = 0; u < count_units(k, block); u++)
            REQUIRE(unit_matches(k, block, u, &given, rank * block.len),
                    "block %u of '%s' is wrong after step %u", rank, k->name, r->step);
    }
}

void judge_reading(actor *a, const reading *r)
{
    const key_plan *k = &a->attempt->world->plan.keys[r->key];
    static const char *const kinds[] = {"a read of an exact key",
                                        "a read of a lossy key",
                                        "a read of an async key",
                                        "an allreduce",
                                        "a broadcast",
                                        "a reduce-scatter",
                                        "an allgather"};
    census_note("judged", k->spec.dim ? "a read of a table" : kinds[k->role]);
    if (k->role == KEY_TALLY) {
        judge_tally(a, r);
        return;
    }
    if (k->role == KEY_GATHER) {
        judge_blocks(a->attempt, r);
        return;
    }
    if (k->role != KEY_SCATTER)
        judge_agreement(a->attempt, r);
    search s;
    int64_t unit = search_history(&s, a->attempt, r, r->step);
    REQUIRE(unit < 0, "%s %" PRId64 " of '%s' is wrong after step %u",
            k->spec.dim ? "row" : "chunk", unit, k->name, r->step);
    if (s.forked || k->role >= KEY_ALLREDUCE)
        return;
    REQUIRE(r->result.version == s.version,
            "'%s' is at version %" PRIu64 " after step %u, and not %" PRIu64, k->name,
            r->result.version, r->step, s.version);
    if (r->of_round)
        judge_skips(a->attempt, r);
}

/* Slots of an earlier attempt may live on in its ranks, so only the first is held to it. With a
 * map, a copy that nobody waits for may be behind. */
void judge_rounds_before_barrier(const actor *a)
{
    const attempt *t = a->attempt;
    const plan *p = &t->world->plan;
    const step *now = &p->steps[a->step];
    if (t->index > 0 || t->over || p->elastic || p->replicas)
        return;
    EACH_BIT (k, plan_keys(p, KEY_EXACT) | plan_keys(p, KEY_LOSSY)) {
        search s = {0};
        if (now->kind != STEP_DELETE || !(now->keys >> k & 1))
            search_history(&s, t, &(reading){k}, a->step - 1 - t->queued[a->step][k]);
        shadows_promise(key_id(p->keys[k].name), s.version);
    }
}

void judge_balance(attempt *t, const reading *r, const float *residual)
{
    const plan *p = &t->world->plan;
    for (size_t i = 0; residual && i < r->tensor.len; i++)
        t->owed[i] += residual[i];
    if (++t->debtors < p->ranks)
        return;
    /* Residuals outlast a run only in a checkpoint. */
    for (const attempt *each = t; each->parent; each = each->parent)
        if (each->parent_step == MAX_STEPS)
            return;
    float *values = r->tensor.data;
    for (size_t i = 0; i < r->tensor.len; i++)
        values[i] = fabsf(roundf(values[i] + t->owed[i]));
    search s;
    int64_t unit = search_history(&s, t, r, r->step);
    census_note("judged", t->parent ? "a codec's balance after a restore" : "a codec's balance");
    REQUIRE(unit < 0, "chunk %" PRId64 " of '%s' and its residuals are not what was pushed", unit,
            p->keys[r->key].name);
}

/* A set of rows may race with a round, so there the library can go only by versions. */
static bool sets_twin_rows(const plan *p)
{
    for (const step *s = p->steps; s < p->steps + p->step_count; s++)
        if (s->kind == STEP_SET && s->keys & TWIN_KEYS)
            return p->keys[0].spec.dim || p->keys[1].spec.dim;
    return false;
}

void judge_observation(const attempt *t, const reading *readings, size_t count)
{
    const plan *p = &t->world->plan;
    uint32_t twin_steps = UINT32_MAX;
    for (const reading *r = readings; r < readings + count; r++) {
        uint32_t steps = 0;
        search s = {0};
        census_note("judged", "an observer's read");
        for (uint32_t at = r->step; at <= t->furthest_step && at < p->step_count; at++)
            if (search_history(&s, t, r, at) < 0 && (s.forked || s.version == r->result.version))
                steps |= 1U << at;
        REQUIRE(steps, "'%s' at version %" PRIu64 " is of no step from %u on", p->keys[r->key].name,
                r->result.version, r->step);
        /* Until a key has been written, only a read of just its group shows where it belongs. */
        bool grouped = (count == 2 && readings[1].key == 1) ||
                       (!t->parent && !p->elastic && r->result.version > 0);
        if (p->twins && TWIN_KEYS >> r->key & 1 && grouped)
            twin_steps &= steps;
    }
    REQUIRE(twin_steps || sets_twin_rows(p),
            "keys that are written in one batch are read from different ones");
}
