#include "tests/sim/plan.h"

#include "base/text.h"

#include <string.h>

#define CHUNK CODEC_CHUNK_ELEMS

const char *step_name(step_kind kind)
{
    static const char *const names[] = {"init",    "round", "configure", "set",       "delete",
                                        "barrier", "drain", "regroup",   "checkpoint"};
    return names[kind];
}

uint32_t plan_keys(const plan *p, key_role role)
{
    uint32_t mask = 0;
    for (uint32_t k = 0; k < p->key_count; k++)
        mask |= (uint32_t)(p->keys[k].role == role) << k;
    return mask;
}

static bool may_relay(const plan *p)
{
    return p->host_reduce && !p->deterministic && !p->elastic;
}

/* Keys span servers from 4 chunks on, pages from 16, and lanes from 32 for each server. Two strands
 * have stripes of more than a chunk from 128. */
static uint64_t choose_len(const plan *p, dice *d)
{
    if (p->hybrid && may_relay(p) && one_in(d, 100))
        return between(d, 128 * CHUNK, MAX_UNITS * CHUNK);
    if (p->hybrid && may_relay(p) && one_in(d, 6))
        return between(d, 2 * CHUNK, 10 * CHUNK);
    if (one_in(d, 50))
        return between(d, 16, 70) * CHUNK + below(d, 2) * below(d, CHUNK);
    if (p->elastic && one_in(d, 4)) /* several frames, between which a rank may be lost */
        return between(d, 4, 12) * CHUNK;
    if (!one_in(d, 3))
        return any_scale(d, 1, CHUNK) - 1;
    return between(d, 1, 6) * CHUNK + below(d, 4) * below(d, CHUNK / 4);
}

static void add_option(key_plan *k, const char *text)
{
    text_append(k->options, sizeof k->options, " %s", text);
}

static void choose_update(const plan *p, key_plan *k, gkv_dtype dtype, dice *d)
{
    static const char *const reductions[] = {"reduce=min", "reduce=max", "reduce=sum"};
    static const char *const updates[] = {"reduce=mean", "optimizer=add", "optimizer=sgd lr=0.25",
                                          "optimizer=sgd lr=0.25 momentum=0.5", "optimizer=adam"};
    bool stored = k->role == KEY_EXACT || k->role == KEY_LOSSY;
    if (k->balanced)
        add_option(k, "reduce=sum optimizer=add");
    else if (!dtypes[dtype].is_float || one_in(d, 4))
        add_option(k, PICK(d, reductions));
    else /* Adam counts its steps by part, which the oracle cannot follow through a rank's loss. */
        add_option(k, updates[stored ? below(d, COUNT_OF(updates) - p->elastic) : 0]);
}

static void choose_codecs(const plan *p, key_plan *k, gkv_dtype dtype, dice *d)
{
    static const char *const codecs[] = {"none", "fp16", "bf16", "int8",
                                         "2bit", "1bit", "topk", "int4"};
    static const char *const harmless[] = {"codec=fp16", "codec=bf16"}; /* to small integers */
    /* A relay encodes the mean of what it sums, which is no integer. */
    bool stays_whole = !may_relay(p) || strstr(k->options, "=min") || strstr(k->options, "=max");
    if (k->balanced) {
        text_append(k->options, sizeof k->options, " codec=%s", codecs[between(d, 3, 7)]);
    } else if (k->lossy) {
        text_append(k->options, sizeof k->options, " codec=%s", PICK(d, codecs));
        text_append(k->options, sizeof k->options, " pull_codec=%s", PICK(d, codecs));
    } else if (dtypes[dtype].accumulator == GKV_DTYPE_F32 && !p->ring && stays_whole &&
               one_in(d, 6)) {
        add_option(k, PICK(d, harmless));
    } else {
        k->fractions = p->deterministic && dtypes[dtype].is_float;
    }
    if (one_in(d, 16))
        add_option(k, "zstd=on");
}

static void choose_rows(key_plan *k, dice *d)
{
    uint32_t rows = any_scale(d, 1, MAX_UNITS);
    k->unit = any_scale(d, 1, one_in(d, 8) ? 2000 : 64);
    k->len = rows * k->unit;
    for (uint32_t i = 0; i < rows; i++)
        k->ids[i] = roll(d);
    text_append(k->options, sizeof k->options, " dim=%zu init=zeros", (size_t)k->unit);
}

static uint32_t balanced_keys(const plan *p)
{
    uint32_t mask = 0;
    for (uint32_t k = 0; k < p->key_count; k++)
        mask |= (uint32_t)p->keys[k].balanced << k;
    return mask;
}

static void make_key(plan *p, uint32_t index, dice *d)
{
    static const key_role roles[] = {KEY_EXACT,     KEY_EXACT,     KEY_EXACT,   KEY_EXACT,
                                     KEY_EXACT,     KEY_LOSSY,     KEY_LOSSY,   KEY_TALLY,
                                     KEY_ALLREDUCE, KEY_BROADCAST, KEY_SCATTER, KEY_GATHER};
    static const gkv_dtype narrow[] = {GKV_DTYPE_F32, GKV_DTYPE_F16, GKV_DTYPE_BF16};
    key_plan *k = &p->keys[index];
    *k = (key_plan){.name = {(char)('a' + 4 * index + below(d, 4))}, .role = PICK(d, roles)};
    if ((p->twins && index < 2) || (k->role == KEY_TALLY && p->deterministic))
        k->role = KEY_EXACT;
    if (k->role >= KEY_SCATTER && p->elastic) /* whose size may change */
        k->role = KEY_ALLREDUCE;
    k->lossy = k->role == KEY_LOSSY || (k->role == KEY_ALLREDUCE && !p->ring && one_in(d, 4));
    k->balanced = k->role == KEY_LOSSY && !p->elastic && !balanced_keys(p) && !one_in(d, 3);

    gkv_dtype dtype = one_in(d, 2) ? GKV_DTYPE_F32 : between(d, GKV_DTYPE_F32, GKV_DTYPE_BOOL);
    if (k->role == KEY_TALLY) {
        dtype = GKV_DTYPE_I64;
        add_option(k, "optimizer=add consistency=async");
        if (!one_in(d, 3))
            text_append(k->options, sizeof k->options, " staleness=%u", below(d, 3));
    } else if (k->role != KEY_BROADCAST && k->role != KEY_GATHER) {
        dtype = k->balanced ? GKV_DTYPE_F32 : k->lossy ? PICK(d, narrow) : dtype;
        choose_update(p, k, dtype, d);
        choose_codecs(p, k, dtype, d);
    }
    k->unit = CHUNK;
    k->len = k->balanced ? any_scale(d, 256, MAX_BALANCED_ELEMS) : choose_len(p, d);
    if (k->role >= KEY_SCATTER)
        k->len -= k->len % p->ranks;
    bool table = k->role == KEY_EXACT && dtype == GKV_DTYPE_F32 && one_in(d, 3);
    if (table)
        choose_rows(k, d);
    spec_draft draft = {0};
    fault why;
    REQUIRE(spec_draft_parse(&draft, k->options, &why) == GKV_OK &&
                spec_resolve(&k->spec, dtype, table ? 0 : k->len, &draft, NULL, &why) == GKV_OK,
            "%s", why.message);
    sim_say("'%s' is %s[%zu]%s", k->name, dtypes[dtype].name, (size_t)k->len, k->options);
}

static step *add_step(plan *p, step_kind kind, uint32_t keys, dice *d)
{
    step *s = &p->steps[p->step_count++];
    *s = (step){kind, keys, .actor = below(d, p->ranks), .lr = between(d, 1, 8) / 16.0};
    if (p->twins && keys & TWIN_KEYS && kind != STEP_CONFIGURE)
        s->keys |= TWIN_KEYS;
    return s;
}

static void add_rounds(plan *p, dice *d)
{
    uint32_t all = (1U << p->key_count) - 1, drained = 0;
    bool drains = !p->ring && one_in(d, 5);
    for (uint32_t n = between(d, 1, 3); n > 0; n--) {
        step *s = add_step(p, STEP_ROUND, one_in(d, 2) ? all : between(d, 1, all), d);
        drained |= drains ? (uint32_t)one_in(d, 2) << below(d, p->ranks) : 0;
        s->drained = drained;
        if (p->elastic ? drained : drained >> s->actor & 1) /* the root might be one of them */
            s->keys &= ~plan_keys(p, KEY_BROADCAST);
    }
    if (drains)
        add_step(p, STEP_DRAIN, 0, d);
    else if (may_relay(p) && one_in(d, 3))
        add_step(p, STEP_BARRIER, 0, d);
    p->drains |= drains;
}

static void add_steps(plan *p, dice *d)
{
    uint32_t stored = plan_keys(p, KEY_EXACT) | plan_keys(p, KEY_LOSSY);
    uint32_t some = stored & (uint32_t)roll(d), tunable = 0;
    EACH_BIT (k, stored)
        tunable |= (optimizers[p->keys[k].spec.optimizer].hypers >> HYPER_LR & 1) << k;
    uint32_t choice = below(d, p->elastic ? 12 : 10);
    if (p->durable && one_in(d, 3)) {
        add_step(p, STEP_CHECKPOINT, 0, d);
    } else if (choice == 0) {
        add_step(p, STEP_CONFIGURE, tunable, d);
    } else if (choice == 1) {
        add_step(p, STEP_SET, some & ~balanced_keys(p), d);
    } else if (choice == 2) {
        some &= p->twins ? ~TWIN_KEYS : ~0U;
        add_step(p, STEP_DELETE, some, d);
        add_step(p, STEP_INIT, some, d);
    } else if (choice == 3) {
        add_step(p, STEP_BARRIER, 0, d);
    } else if (choice >= 10) {
        add_step(p, STEP_REGROUP, 0, d);
        p->drains = true;
    } else {
        add_rounds(p, d);
    }
}

/* Ranks are on machines 1 to 4. A server is beside some, has its own, or cannot tell. */
static void choose_servers(plan *p, dice *d)
{
    p->servers = below(d, MAX_SIM_SERVERS + 1);
    p->hybrid = p->servers > 0 && one_in(d, 3);
    p->rooted = p->servers == 0 || (p->hybrid && one_in(d, 2));
    if (p->hybrid && one_in(d, 2))
        p->servers = 1;
    for (uint32_t i = 0; i < p->servers; i++) {
        p->lanes[i] = one_in(d, 2) ? 1 : between(d, 1, MAX_SIM_LANES);
        p->server_machines[i] = one_in(d, 3) ? below(d, 4) : 10 + i;
    }
}

housing plan_housing(const plan *p, dice *d)
{
    housing h = {0};
    uint32_t machines = one_in(d, 2) ? 2 : between(d, 1, 4);
    bool in_turn = one_in(d, 2), troubled = one_in(d, 6);
    for (uint32_t i = 0; i < MAX_ACTORS; i++) {
        h.machines[i] = one_in(d, 16) ? 0 : 1 + (in_turn ? i % machines : below(d, machines));
        if (troubled && one_in(d, 3))
            h.obstacles[i] = between(d, CANNOT_LISTEN, CANNOT_ACCEPT);
        if (i < p->ranks)
            sim_say("rank %u is on machine %u, with obstacle %u", i, (unsigned)h.machines[i],
                    h.obstacles[i]);
    }
    return h;
}

static void choose_map(plan *p, dice *d)
{
    p->servers = MAX_SIM_SERVERS;
    p->replicas = one_in(d, 8) ? 1 : 2;
    p->first_servers = between(d, p->replicas, p->servers);
    p->slots = between(d, p->first_servers + (p->replicas == 1), 4);
    for (uint32_t i = 0; i < p->servers; i++)
        p->lanes[i] = 1;
}

void plan_make(plan *p, uint64_t seed, play kind)
{
    dice d = dice_for(seed, 1);
    *p = (plan){.seed = seed};
    p->weather.latency_us = any_scale(&d, 16, 5000);
    p->weather.bytes_per_us = any_scale(&d, 64, 10000);
    p->weather.small_frames = one_in(&d, 2);
    choose_servers(p, &d);
    p->first_servers = p->servers;
    if (kind == PLAY_REPLICAS)
        choose_map(p, &d);
    p->ranks = one_in(&d, 2) ? between(&d, 2, 3) : between(&d, 1, MAX_FOUNDERS);
    p->deterministic = one_in(&d, p->hybrid ? 8 : 4);
    p->host_reduce = !one_in(&d, 8);
    p->ring = p->servers == 0 && !p->deterministic && one_in(&d, 3);
    p->elastic = p->servers > 0 && !p->hybrid && one_in(&d, 2);
    if (kind == PLAY_RELAYS || (kind == PLAY_REPLICAS && one_in(&d, 5))) {
        p->ranks = between(&d, 3, MAX_FOUNDERS);
        p->deterministic = p->elastic = false;
        p->host_reduce = true;
    }
    p->hasty = one_in(&d, 5);
    p->durable = one_in(&d, 2);
    p->replica_sets = p->elastic ? 1 : between(&d, 1, 3);
    p->keep_checkpoints = between(&d, 1, 2);
    p->disk_latency_us = any_scale(&d, 4, 2000);
    p->key_count = between(&d, 1, MAX_KEYS);
    p->twins = p->key_count > 1 && one_in(&d, 3);
    for (uint32_t k = 0; k < p->key_count; k++)
        make_key(p, k, &d);

    add_step(p, STEP_INIT,
             plan_keys(p, KEY_EXACT) | plan_keys(p, KEY_LOSSY) | plan_keys(p, KEY_TALLY), &d);
    for (uint32_t goal = between(&d, 3, 10); p->step_count < goal;)
        add_steps(p, &d);
    if (may_relay(p) && one_in(&d, 4)) /* right before the ranks close */
        add_step(p, STEP_ROUND, plan_keys(p, KEY_EXACT), &d);
    for (const step *s = p->steps; s < p->steps + p->step_count; s++)
        sim_say("step %td: %s of keys 0x%x; actor %u, drained 0x%x", s - p->steps,
                step_name(s->kind), s->keys, s->actor, s->drained);
}
