/* A rank. All follow one script, but each in its own order, batches and forms of call. */
#include "base/text.h"
#include "tests/sim/batch.h"
#include "tests/sim/checkpoints.h"
#include "tests/sim/relays.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct trainer {
    actor *actor;
    attempt *attempt;
    const plan *plan;
    dice *dice;
    gkv *kv;
    list pending;
    bool hasty; /* it waits for no round of its own accord */
    checkpointer checkpoints;
} trainer;

static bool goes_on(const trainer *t)
{
    return t->actor->status == GKV_OK && !t->actor->process.killed;
}

/* For a blocking call. */
#define CALL(t, call) note_outcome(t, (began_us = sim_now_us, call), &began_us)

static bool note_outcome(trainer *t, gkv_status status, const uint64_t *began_us)
{
    if (status != GKV_OK)
        judge_failure(t->actor, status, gkv_error(), *began_us);
    return goes_on(t);
}

/* What a rank gives to a step is the same in every attempt. */
static dice dice_for_deed(const trainer *t, uint32_t index, uint32_t k)
{
    return dice_for(t->plan->seed, 100 + (t->actor->step * MAX_KEYS + k) * MAX_ACTORS + index);
}

static deed *record(trainer *t, uint32_t k, uint32_t whose_values)
{
    dice d = dice_for_deed(t, whose_values, k);
    deed *mine = &t->attempt->deeds[t->actor->step][k][t->actor->index];
    *mine = (deed){true, .rank = (uint32_t)t->actor->rank, .weight = 1, {(uint32_t)roll(&d)}};
    return mine;
}

static gkv_tensor tensor_for(const trainer *t, uint32_t k, uint32_t values)
{
    pattern p;
    if (t->plan->keys[k].role == KEY_TALLY)
        tally_pattern(t->actor, &p);
    else
        pattern_make(&t->plan->keys[k], values, &p);
    return tensor_new(&t->plan->keys[k], &p);
}

/* Takes the keys of the next batch out of `*left`. */
static uint32_t next_keys(const trainer *t, uint32_t *left)
{
    uint32_t keys = 0;
    while (*left && !keys)
        keys = *left & (one_in(t->dice, 3) ? ~0U : (uint32_t)roll(t->dice));
    if (t->plan->twins && keys & TWIN_KEYS)
        keys = *left & TWIN_KEYS;
    *left &= ~keys;
    return keys;
}

/* ---- Rounds ---- */

static void vary(trainer *t, uint32_t k, deed *mine)
{
    const key_plan *key = &t->plan->keys[k];
    bool stored = key->role <= KEY_LOSSY;
    dice d = dice_for_deed(t, t->actor->index, k);
    if (key->balanced || key->role == KEY_TALLY || key->role == KEY_GATHER ||
        (key->role == KEY_ALLREDUCE && t->plan->ring))
        return;
    mine->weight = one_in(&d, 3) ? below(&d, 4) : 1;
    mine->weight = dtypes[key->spec.dtype].is_float ? mine->weight : mine->weight > 0;
    mine->skips = stored && one_in(&d, 24);
    mine->values[1] = stored && one_in(&d, 8) ? (uint32_t)roll(&d) : 0;
}

/* Returns whether it leaves the key to be pulled. */
static bool add_push(trainer *t, batch *b, uint32_t k, bool alone)
{
    const key_plan *key = &t->plan->keys[k];
    deed *mine = record(t, k, t->actor->index);
    vary(t, k, mine);
    gkv_op_kind kind = key->role == KEY_ALLREDUCE             ? GKV_ALLREDUCE
                       : !key->spec.dim && one_in(t->dice, 2) ? GKV_PUSHPULL
                                                              : GKV_PUSH;
    uint32_t flags = kind == GKV_PUSH && one_in(t->dice, 2) ? GKV_DETACH : 0;
    gkv_op *op = batch_add(b, kind, k);
    op->options = kind == GKV_ALLREDUCE ? key->options : NULL;
    op->flags = flags;
    if (mine->weight > 0 || mine->values[1] || one_in(t->dice, 2)) {
        op->in = tensor_for(t, k, mine->values[0]);
        op->flags |= mine->weight != 1 ? GKV_WEIGHTED : 0;
        op->weight = mine->weight;
    }
    if (mine->skips && alone && mine->weight > 0 && op->in.len > 0 && key->spec.optimizer)
        dtype_store(op->in.dtype, op->in.data, below(t->dice, op->in.len), NAN);
    else if (mine->skips)
        op->flags |= GKV_SKIP;
    if (kind != GKV_PUSH)
        batch_read(b);
    if (mine->values[1]) {
        op = batch_add(b, GKV_PUSH, k);
        op->flags = flags;
        op->in = tensor_for(t, k, mine->values[1]);
    }
    return kind == GKV_PUSH;
}

static void add_broadcast(trainer *t, batch *b, uint32_t k, uint32_t root)
{
    deed *mine = record(t, k, root);
    mine->weight = mine->rank == root;
    gkv_op *op = batch_add(b, GKV_BROADCAST, k);
    op->root = (int32_t)root;
    op->in = mine->rank == root ? tensor_for(t, k, mine->values[0]) : GKV_NO_TENSOR;
    batch_read(b);
}

static void add_blocks(trainer *t, batch *b, uint32_t k)
{
    const key_plan *key = &t->plan->keys[k];
    deed *mine = record(t, k, t->actor->index);
    vary(t, k, mine);
    gkv_op *op = batch_add(b, key->role == KEY_SCATTER ? GKV_REDUCE_SCATTER : GKV_ALLGATHER, k);
    op->options = key->role == KEY_SCATTER ? key->options : NULL;
    op->flags = mine->weight != 1 ? GKV_WEIGHTED : 0;
    op->weight = mine->weight;
    batch_read_blocks(b, tensor_for(t, k, mine->values[0]));
}

static void add_pulls(batch *b, uint32_t keys)
{
    EACH_BIT (k, keys) {
        batch_add(b, GKV_PULL, k);
        batch_read(b);
    }
}

static void pull(trainer *t, uint32_t keys)
{
    batch *b = batch_new(t->actor);
    add_pulls(b, keys);
    batch_submit(b, t->kv, &t->pending);
}

/* The same on every rank. A limit that is never reached leaves the model's values as they are. */
static uint32_t clipped_keys(const trainer *t, const step *s)
{
    dice d = dice_for_deed(t, 0, MAX_KEYS - 1);
    uint64_t bits = one_in(&d, 3) ? roll(&d) : 0;
    uint32_t keys = s->keys & (uint32_t)(bits | bits >> 32), clipped = 0;
    EACH_BIT (k, keys & ~(t->plan->twins ? TWIN_KEYS : 0)) {
        const key_spec *spec = &t->plan->keys[k].spec;
        clipped |= (uint32_t)(spec->optimizer && !spec->dim && dtypes[spec->dtype].is_float &&
                              spec->consistency == CONSISTENCY_SYNC)
                   << k;
    }
    return clipped;
}

static void clip(batch *b, uint32_t keys)
{
    for (size_t i = 0; i < b->count; i++)
        if (keys >> b->readings[i].key & 1)
            b->ops[i].max_grad_norm = INFINITY;
    census_note("a rank's step", "a clipped round");
}

static void do_round(trainer *t, const step *s)
{
    uint32_t unread = 0, clipped = clipped_keys(t, s);
    for (uint32_t left = s->keys, keys; (keys = next_keys(t, &left));) {
        keys |= keys & clipped ? clipped : 0;
        left &= ~keys;
        batch *b = batch_new(t->actor);
        EACH_BIT (k, keys) {
            if (t->plan->keys[k].role == KEY_BROADCAST)
                add_broadcast(t, b, k, s->actor % (uint32_t)gkv_size(t->kv));
            else if (t->plan->keys[k].role >= KEY_SCATTER)
                add_blocks(t, b, k);
            else
                unread |= (uint32_t)add_push(t, b, k, keys == 1U << k) << k;
        }
        if (keys & clipped)
            clip(b, clipped);
        if (one_in(t->dice, 4)) {
            add_pulls(b, unread);
            unread = 0;
        }
        batch_submit(b, t->kv, &t->pending);
        if (one_in(t->dice, 4))
            fiber_sleep(any_scale(t->dice, 8, 4 * t->plan->weather.latency_us));
    }
    if (unread && !one_in(t->dice, 4))
        pull(t, unread);
    if (!one_in(t->dice, t->hasty ? 1 : 3))
        batches_finish(&t->pending);
}

/* ---- Other steps ---- */

static void pass_barrier(trainer *t)
{
    uint64_t began_us;
    judge_arrival(t->actor);
    if (CALL(t, gkv_barrier(t->kv)))
        judge_barrier(t->actor);
}

static bool meet(trainer *t)
{
    batches_finish(&t->pending);
    if (goes_on(t))
        pass_barrier(t);
    return goes_on(t);
}

/* Those of a newcomer, or after a restore, only read. */
static void declare(trainer *t, uint32_t all, bool creates)
{
    for (uint32_t left = all, keys; (keys = next_keys(t, &left));) {
        batch *b = batch_new(t->actor);
        EACH_BIT (k, keys) {
            const key_plan *key = &t->plan->keys[k];
            /* Under on_loss=continue, any rank may turn out to be the one whose value counts. */
            uint32_t whose = t->plan->elastic ? 0 : t->actor->index;
            uint32_t values = creates ? record(t, k, whose)->values[0] : 0;
            gkv_op *op = batch_add(b, GKV_INIT, k);
            op->options = key->options;
            if (key->spec.dim)
                continue;
            op->in =
                key->role == KEY_TALLY ? tensor_new(key, &(pattern){0}) : tensor_for(t, k, values);
            batch_read(b);
        }
        batch_submit(b, t->kv, &t->pending);
    }
    if (!creates || !one_in(t->dice, 4))
        batches_finish(&t->pending);
}

static void do_to_each(trainer *t, gkv_op_kind kind, uint32_t all, const char *options)
{
    for (uint32_t left = all, keys; (keys = next_keys(t, &left));) {
        batch *b = batch_new(t->actor);
        EACH_BIT (k, keys) {
            uint32_t values = record(t, k, 0)->values[0];
            gkv_op *op = batch_add(b, kind, k);
            op->options = options;
            op->in = kind == GKV_SET ? tensor_for(t, k, values) : GKV_NO_TENSOR;
        }
        batch_submit(b, t->kv, &t->pending);
    }
}

/* Tells newcomers where the script has got to. */
static void catch_up(trainer *t)
{
    uint64_t began_us;
    int32_t reached = (int32_t)t->actor->step;
    t->actor->rank = gkv_rank(t->kv);
    if (CALL(t, gkv_allreduce(t->kv, "z", GKV_I32(&reached, 1), "reduce=max")))
        t->actor->step = (uint32_t)reached;
}

static void do_step(trainer *t, const step *s)
{
    uint64_t began_us;
    char options[32];
    switch (s->kind) {
    case STEP_INIT:
        declare(t, s->keys, true);
        break;
    case STEP_ROUND:
        do_round(t, s);
        break;
    case STEP_CONFIGURE:
        snprintf(options, sizeof options, "lr=%g", s->lr);
        do_to_each(t, GKV_CONFIGURE, s->keys, options);
        break;
    case STEP_SET:
        if (meet(t) && t->actor->index == s->actor)
            do_to_each(t, GKV_SET, s->keys, NULL);
        if (meet(t) && one_in(t->dice, 2))
            pull(t, s->keys);
        break;
    case STEP_DELETE:
        if (meet(t))
            do_to_each(t, GKV_DELETE, s->keys, NULL);
        meet(t);
        break;
    case STEP_BARRIER:
        pass_barrier(t);
        break;
    case STEP_DRAIN:
        CALL(t, gkv_drain(t->kv));
        break;
    case STEP_REGROUP:
        if (CALL(t, gkv_regroup(t->kv)))
            catch_up(t);
        break;
    case STEP_CHECKPOINT:
        checkpoint_take(&t->checkpoints, t->kv);
        break;
    }
}

/* ---- The script ---- */

static bool join(trainer *t)
{
    actor *a = t->actor;
    const plan *p = t->plan;
    char options[256] = "";
    /* A newcomer's size keeps it from beginning a run of its own. */
    if (a->index < p->ranks)
        text_append(options, sizeof options, "rank=%u size=%u", a->index, p->ranks);
    else
        text_append(options, sizeof options, "size=%d", MAX_ACTORS);
    text_append(options, sizeof options, " stall_warning=400ms keep_checkpoints=%u%s%s%s%s",
                p->keep_checkpoints, p->deterministic ? " deterministic=on" : "",
                p->ring ? " algorithm=ring" : "", p->elastic ? " on_loss=continue" : "",
                t->attempt->replaces ? " if_exists=replace" : "");
    text_append(options, sizeof options, "%s%s", p->hybrid ? " mode=hybrid" : "",
                p->host_reduce ? "" : " host_reduce=off");
    uint64_t began_us;
    fiber_sleep(any_scale(t->dice, 1, 1000));
    if (!CALL(t, actor_open(a, options, &t->kv)))
        return false;
    a->rank = gkv_rank(t->kv);
    judge_opening(a, gkv_resumed(t->kv));
    if (a->index >= p->ranks) {
        census_note("membership", "a newcomer is admitted");
        catch_up(t);
    } else if (p->durable) {
        checkpoint_restore(a, t->kv);
    }
    if (!goes_on(t) || (a->index >= p->ranks && a->step == 0)) /* all who knew the step have gone */
        return false;
    t->attempt->begun = true;
    if (a->step == 0)
        return true;
    declare(t, p->steps[0].keys, false);
    a->step++;
    return true;
}

static void obey(trainer *t, mishap *m)
{
    mishap_strikes(m);
    if (m->kind == MISHAP_ABORT)
        gkv_abort(t->kv, "it was told to");
    else if (m->kind == MISHAP_ABANDON)
        gkv_abandon(t->kv, "it was told to");
}

static bool follow_script(trainer *t)
{
    actor *a = t->actor;
    for (; a->step < t->plan->step_count && goes_on(t); a->step++) {
        const step *s = &t->plan->steps[a->step];
        t->attempt->furthest_step = (uint32_t)max_u64(t->attempt->furthest_step, a->step);
        fibers_wake(t->attempt);
        while (a->step >= t->attempt->waits_at && !t->attempt->over && !a->process.killed)
            fiber_wait(t->attempt, sim_now_us + TIMEOUT_US);
        if (a->orders) {
            obey(t, a->orders);
            return false;
        }
        if (s->drained >> a->index & 1)
            continue;
        /* A rank that is merely late is no failure. */
        if (one_in(t->dice, 200))
            fiber_sleep(3 * TIMEOUT_US / 2);
        sim_say("STEP %u: %s", a->step, step_name(s->kind));
        if (goes_on(t))
            do_step(t, s);
        if (goes_on(t))
            census_note("a rank's step", step_name(s->kind));
    }
    return goes_on(t);
}

/* A relay's residual counts for its whole group, so a drain upsets the balance. */
static void show_balance(trainer *t, uint32_t k)
{
    const plan *p = t->plan;
    for (const step *s = p->steps; s < p->steps + p->step_count; s++)
        if (s->drained && s->keys >> k & 1)
            return;
    uint64_t began_us;
    reading r = {k, p->step_count - 1, tensor_new(&p->keys[k], &(pattern){.bytes = {0}}),
                 .with_residuals = true};
    if (CALL(t, gkv_pull(t->kv, p->keys[k].name, r.tensor)))
        judge_balance(t->attempt, &r, residual_of(t->kv, p->keys[k].name));
    free(r.tensor.data);
}

void *trainer_main(void *arg)
{
    actor *a = arg;
    trainer t = {a, a->attempt, &a->attempt->world->plan, &a->dice};
    list_init(&t.pending);
    t.hasty = t.plan->hasty || one_in(t.dice, 8);
    t.checkpoints.actor = a;
    bool through = join(&t) && follow_script(&t);
    for (uint32_t k = 0; through && k < t.plan->key_count; k++)
        if (t.plan->keys[k].balanced)
            show_balance(&t, k);
    if (through && !t.hasty && one_in(t.dice, 2))
        batches_finish(&t.pending);
    sim_say("closes");
    a->closing = t.kv && goes_on(&t);
    gkv_status status = gkv_close(t.kv);
    a->finished = note_outcome(&t, status, &sim_now_us) && through;
    if (a->finished && t.plan->elastic && attempt_is_harmed(t.attempt))
        census_note("membership", "a rank finishes in spite of a mishap");
    LIST_EACH (batch, b, &t.pending, link)
        REQUIRE(b->completed, "a request outlives its connection");
    batches_finish(&t.pending);
    checkpoint_finish(&t.checkpoints);
    fibers_wake(a->attempt);
    return NULL;
}
