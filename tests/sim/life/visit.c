#include "tests/sim/life/visit.h"

#include "base/text.h"
#include "tests/sim/shadow.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STAMP_SHIFT 24 /* an element is its stamp's number, above its own index */

static const char *const key_names[KEY_COUNT] = {"a", "b", "c", "spare"};

visit *visit_start(life *l, const char *role, void *(*body)(void *))
{
    REQUIRE(l->visit_count < MAX_VISITS, "too many visits");
    visit *v = &l->visits[l->visit_count];
    *v = (visit){.life = l};
    snprintf(v->process.name, sizeof v->process.name, "%s%u", role, l->visit_count++);
    v->fiber = fiber_start(&v->process, body, v);
    return v;
}

static void hear(void *arg, gkv_log_level level, const char *line)
{
    visit *v = arg;
    play_log(arg, level, line);
    v->told.rolled_back |= strstr(line, "goes back to checkpoint") != NULL;
    v->told.emptied |= strstr(line, "starts empty") || strstr(line, "starts afresh since");
}

gkv_status visit_open(visit *v, const char *options)
{
    char all[256] = "";
    text_append(all, sizeof all, "stall_warning=400ms log=warn keep_checkpoints=%u %s",
                v->life->keep_checkpoints, options);
    return play_open(&v->kv, &v->process, v->life->cluster.size, 4, all,
                     (gkv_hooks){.arg = v, .log = hear});
}

gkv_status visit_close(visit *v)
{
    gkv *kv = v->kv;
    v->kv = NULL;
    return gkv_close(kv);
}

/* ---- Mishaps ---- */

static void *doom_main(void *arg)
{
    visit *v = arg;
    life *l = v->life;
    dice *d = &l->dice;
    if (v->dies_in_set || one_in(d, 4))
        fiber_wait(&slot_takes_set, sim_now_us + 16 * (uint64_t)l->latency_us + 1000);
    else if (one_in(d, 3))
        fiber_wait(&v->process.sends_bulk, sim_now_us + below(d, 16 * (uint64_t)l->latency_us));
    else
        fiber_sleep(any_scale(d, 8, 16 * (l->latency_us + l->disk_latency_us)));
    if (fiber_ended(v->fiber))
        return NULL;
    v->struck = true;
    if (!v->dies_in_set && one_in(d, 5)) {
        life_crash(l, below(d, l->cluster.size));
    } else {
        sim_say("MISHAP: %s is killed", v->process.name);
        census_note("life", "a run or tool is killed");
        process_kill(&v->process);
    }
    return NULL;
}

void visit_announce(visit *v, const char *topic, const char *call)
{
    sim_say("CALL: %s", call);
    census_note(topic, call);
    v->told = (warnings){0};
    if (v->calls_to_live > 0 && --v->calls_to_live == 0)
        v->doom = fiber_start(&v->process, doom_main, v);
}

bool visit_must_succeed(visit *v, gkv_status status)
{
    REQUIRE(status == GKV_OK || (v->struck && status != GKV_E_PROTOCOL), "nothing explains %s: %s",
            gkv_status_name(status), gkv_error());
    return !v->struck;
}

bool visit_succeeds(visit *v, gkv_status status, gkv_status excused)
{
    if (status != GKV_OK)
        sim_say("%s: %s", gkv_status_name(status), gkv_error());
    bool lacks_memory = status == GKV_E_MEMORY && v->life->memory_is_full;
    if (lacks_memory)
        census_note("life", "a call is refused for want of memory");
    if (lacks_memory || (status != GKV_OK && status == excused))
        return false;
    return visit_must_succeed(v, status);
}

/* ---- Values ---- */

typedef struct batch {
    gkv_op ops[KEY_COUNT];
    size_t count;
} batch;

static gkv_tensor tensor_new(uint64_t len)
{
    int32_t *values = malloc(len * sizeof *values);
    REQUIRE(values, "out of memory");
    return GKV_I32(values, len);
}

/* Each operation has one tensor, as its `out`. */
static batch batch_of(const life *l, item what, gkv_op how)
{
    batch b = {.count = what == ITEM_GROUP ? GROUP_KEYS : 1};
    for (size_t i = 0; i < b.count; i++) {
        size_t k = what == ITEM_GROUP ? i : GROUP_KEYS;
        b.ops[i] = how;
        b.ops[i].key = key_names[k];
        b.ops[i].out = tensor_new(l->lens[k]);
    }
    return b;
}

static void fill(gkv_tensor t, stamps stamp)
{
    int32_t *values = t.data, first = __builtin_ctzll(stamp) << STAMP_SHIFT;
    for (uint64_t i = 0; i < t.len; i++)
        values[i] = first + (int32_t)i;
}

static stamps stamps_in(gkv_tensor t)
{
    const uint32_t *values = t.data;
    stamps found = 0;
    for (uint32_t i = 0; i < t.len; i++) {
        REQUIRE(((values[i] - i) & ~(63U << STAMP_SHIFT)) == 0 && values[i] != i,
                "element %u is 0x%x, which nobody wrote", i, values[i]);
        found |= (stamps)1 << (values[i] >> STAMP_SHIFT);
    }
    return found;
}

static void add_stamps(contents *seen, item what, stamps found)
{
    seen->of[what] |= found;
    bool several = __builtin_popcountll(seen->of[what]) > 1;
    seen->mixed |= several && what == ITEM_GROUP;
}

gkv_status visit_write(visit *v, gkv_op_kind kind, item what, stamps stamp)
{
    sim_say("writes the stamp 0x%llx", (unsigned long long)stamp);
    if (stamp == ABSENT)
        return gkv_delete(v->kv, key_names[GROUP_KEYS]);
    batch b = batch_of(v->life, what, (gkv_op){kind});
    for (gkv_op *op = b.ops; op < b.ops + b.count; op++) {
        fill(op->out, stamp);
        op->in = op->out;
        op->out = kind == GKV_PUSHPULL ? op->in : GKV_NO_TENSOR;
    }
    gkv_status status = gkv_execute(v->kv, b.ops, b.count, NULL);
    for (gkv_op *op = b.ops; op < b.ops + b.count; op++)
        free(op->in.data);
    return status;
}

gkv_status visit_read(visit *v, item what, gkv_op how, contents *seen)
{
    batch b = batch_of(v->life, what, how);
    gkv_status status = gkv_execute(v->kv, b.ops, b.count, NULL);
    for (gkv_op *op = b.ops; op < b.ops + b.count; op++) {
        if (status == GKV_OK)
            add_stamps(seen, what, stamps_in(op->out));
        free(op->out.data);
    }
    return status;
}

gkv_status visit_survey(visit *v, contents *seen)
{
    *seen = (contents){0};
    gkv_status status = GKV_OK;
    for (size_t k = 0; k < KEY_COUNT && status == GKV_OK; k++) {
        gkv_op pull = {GKV_PULL, GKV_ALLOW_TORN, key_names[k], .out = tensor_new(v->life->lens[k])};
        status = gkv_execute(v->kv, &pull, 1, NULL);
        if (status == GKV_OK || status == GKV_E_NOT_FOUND) {
            add_stamps(seen, k < GROUP_KEYS ? ITEM_GROUP : ITEM_SPARE,
                       status == GKV_OK ? stamps_in(pull.out) : ABSENT);
            status = GKV_OK;
        }
        free(pull.out.data);
    }
    return status;
}

void visit_judge_read(const visit *v, contents seen, contents allowed)
{
    allowed.mixed = !(seen.of[ITEM_GROUP] & ~v->life->ledger.accepted);
    contents_judge(seen, allowed, "to a reader");
}
