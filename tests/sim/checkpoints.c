#include "tests/sim/checkpoints.h"

#include "tests/sim/batch.h"

#include <stdlib.h>
#include <string.h>

/* A rank's state is this, several times over. */
typedef struct stamp {
    bookmark at;
    uint32_t replica_set;
} stamp;

static bool is_older(bookmark a, bookmark b)
{
    return a.attempt != b.attempt ? a.attempt < b.attempt : a.step < b.step;
}

static stamp stamp_for(const actor *a, bookmark at)
{
    return (stamp){at, a->index % a->attempt->world->plan.replica_sets};
}

/* Some states span servers. */
static size_t count_stamps(const actor *a, bookmark at)
{
    dice d = dice_for(a->attempt->world->plan.seed, 50 + at.step);
    return one_in(&d, 4) ? between(&d, 1, 3000) : 1;
}

/* ---- Taking ---- */

static void judge_writing(const checkpointer *c, gkv_status status)
{
    actor *a = c->actor;
    world *w = a->attempt->world;
    bookmark at = {a->attempt->index, c->step};
    sim_say("checkpoint of step %u: %s", c->step, status == GKV_OK ? "written" : gkv_error());
    if (status != GKV_OK && (status != GKV_E_SYSTEM || !attempt_has_met(a->attempt, MISHAP_DISK)))
        judge_failure(a, status, gkv_error(), c->began_us);
    bool replaced = false;
    for (const attempt *later = a->attempt + 1; later < w->attempts + MAX_ATTEMPTS; later++)
        replaced |= later->replaces;
    if (status == GKV_OK && !a->process.killed && !replaced && is_older(w->acked, at))
        w->acked = at;
}

static void on_written(void *arg, gkv_request *request, gkv_status status)
{
    (void)request;
    checkpointer *c = arg;
    judge_writing(c, status);
    gkv_request_free(c->written);
    c->written = NULL;
    fibers_wake(c);
}

void checkpoint_finish(checkpointer *c)
{
    while (c->written)
        fiber_wait(c, NEVER_US);
}

void checkpoint_take(checkpointer *c, gkv *kv)
{
    actor *a = c->actor;
    bookmark at = {a->attempt->index, a->step};
    size_t count = count_stamps(a, at);
    stamp *state = malloc(count * sizeof *state);
    REQUIRE(state, "out of memory");
    for (size_t i = 0; i < count; i++)
        state[i] = stamp_for(a, at);

    checkpointer next = {a, .step = a->step, .began_us = sim_now_us};
    gkv_status status = gkv_checkpoint(kv, state, count * sizeof *state, (int)state->replica_set,
                                       one_in(&a->dice, 2) ? &next.written : NULL);
    free(state);
    if (!next.written) {
        judge_writing(&next, status);
        return;
    }
    checkpoint_finish(c);
    *c = next;
    gkv_on_complete(c->written, on_written, c);
}

/* ---- Restoring ---- */

static bookmark judge_state(const actor *a, const gkv_tensor *state)
{
    const world *w = a->attempt->world;
    stamp first = {0};
    memcpy(&first, state->data, min_u64(state->len, sizeof first));
    bookmark at = first.at;
    REQUIRE(state->len == count_stamps(a, at) * sizeof first && at.attempt < a->attempt->index &&
                at.step < MAX_STEPS && w->plan.steps[at.step].kind == STEP_CHECKPOINT,
            "a state of %zu bytes is not one that was saved", (size_t)state->len);
    stamp own = stamp_for(a, at);
    for (size_t i = 0; i < state->len; i += sizeof own)
        REQUIRE(memcmp((const char *)state->data + i, &own, sizeof own) == 0,
                "the state is torn, or of another replica set");
    for (uint32_t later = at.attempt + 1; later <= a->attempt->index; later++)
        REQUIRE(!w->attempts[later].replaces, "a checkpoint outlives if_exists=replace");
    return at;
}

static void judge_bookmark(actor *a, bookmark at)
{
    attempt *t = a->attempt;
    const world *w = t->world;
    sim_say("restores attempt %u, step %u", at.attempt, at.step);
    REQUIRE(t->over || w->acked.attempt == t->index || !is_older(at, w->acked),
            "the checkpoint of attempt %u, step %u is lost", w->acked.attempt, w->acked.step);
    bool as_others = t->parent_step == (at.step ? at.step : MAX_STEPS) &&
                     (!at.step || t->parent == &w->attempts[at.attempt]);
    REQUIRE(as_others || !t->begun, "ranks restore different checkpoints");
    if (at.step) {
        census_note("judged", "a restored checkpoint");
        t->parent = &w->attempts[at.attempt];
        t->parent_step = a->step = at.step;
        t->furthest_step = (uint32_t)max_u64(t->furthest_step, at.step);
    }
}

/* Whether gkv_open() must itself have rolled back to the newest checkpoint. */
static bool follows_failure(const attempt *t)
{
    if (t->index != 1 || !t->world->acked.step || t->world->acked.attempt != 0)
        return false;
    for (const actor *a = t[-1].actors; a < t[-1].actors + MAX_ACTORS; a++)
        if (a->closing)
            return false;
    return true;
}

/* The key has no tensor unless there is one to look at. */
static reading peek(actor *a, gkv *kv)
{
    const plan *p = &a->attempt->world->plan;
    reading r = {below(&a->dice, p->key_count)};
    if (p->keys[r.key].role > KEY_LOSSY || !follows_failure(a->attempt))
        return r;
    r.tensor = tensor_new(&p->keys[r.key], &(pattern){0});
    gkv_op pull = {GKV_PULL, .key = key_name(a->attempt, r.key), .out = r.tensor};
    op_suit_key(&pull, &p->keys[r.key]);
    gkv_request *request;
    uint64_t began_us = sim_now_us;
    gkv_status status = gkv_execute(kv, &pull, 1, &request);
    if (status == GKV_OK)
        r.result = *gkv_request_result(request, 0);
    else
        judge_failure(a, status, gkv_error(), began_us);
    gkv_request_free(request);
    return r;
}

void checkpoint_restore(actor *a, gkv *kv)
{
    reading early = peek(a, kv);
    gkv_list *state;
    uint64_t began_us = sim_now_us;
    gkv_status status = gkv_restore(kv, &state);
    if (status != GKV_OK)
        judge_failure(a, status, gkv_error(), began_us);
    if (a->status == GKV_OK && !a->process.killed) {
        bookmark at = state ? judge_state(a, gkv_list_tensor(state, 0)) : (bookmark){0};
        judge_bookmark(a, at);
        early.step = at.step;
        if (early.tensor.dtype && !is_older(a->attempt->world->acked, at))
            judge_reading(a, &early);
    }
    gkv_list_free(state);
    free(early.tensor.data);
}
