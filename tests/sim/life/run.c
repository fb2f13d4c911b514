/* A run of one rank. Whoever watches it and however full the servers are, only a mishap of its own
 * may fail it or hold it up. */
#include "tests/sim/life/visit.h"

#define MOST_STEPS 5
#define MOST_ROUND_US (TIMEOUT_US / 2)

#define TOPIC "a run's call"

/* Each step returns whether the run goes on. */

static bool write_item(visit *v, gkv_op_kind kind, item what, stamps stamp)
{
    ledger *l = &v->life->ledger;
    ledger_expect_write(l, what, stamp, true);
    uint64_t began_us = sim_now_us;
    gkv_status status = visit_write(v, kind, what, stamp);
    if (what == ITEM_GROUP ? !visit_must_succeed(v, status) : !visit_succeeds(v, status, GKV_OK))
        return false;
    REQUIRE(sim_now_us - began_us < MOST_ROUND_US, "the run was held up");
    ledger_confirm_write(l, what, stamp);
    return true;
}

static bool do_round(visit *v)
{
    visit_announce(v, TOPIC, "round");
    return write_item(v, GKV_PUSHPULL, ITEM_GROUP, ledger_new_stamp(&v->life->ledger));
}

static bool do_set(visit *v)
{
    visit_announce(v, TOPIC, "set");
    return write_item(v, GKV_SET, ITEM_GROUP, ledger_new_stamp(&v->life->ledger));
}

static bool do_spare(visit *v)
{
    ledger *l = &v->life->ledger;
    bool creates = l->live.of[ITEM_SPARE] == ABSENT;
    visit_announce(v, TOPIC, creates ? "set of a new key" : "delete");
    return write_item(v, GKV_SET, ITEM_SPARE, creates ? ledger_new_stamp(l) : ABSENT);
}

static bool do_checkpoint(visit *v)
{
    visit_announce(v, TOPIC, "checkpoint");
    ledger_expect_checkpoint(&v->life->ledger);
    if (!visit_must_succeed(v, gkv_checkpoint(v->kv, "state", 5, 0, NULL)))
        return false;
    ledger_confirm_checkpoint(&v->life->ledger);
    return true;
}

/* Keys that are there keep their values. */
static bool declare(visit *v)
{
    ledger *l = &v->life->ledger;
    bool creates = l->live.of[ITEM_GROUP] & ABSENT;
    stamps stamp = creates ? ledger_new_stamp(l) : (stamps)1 << 63;
    bool is_new = l->live.of[ITEM_GROUP] == ABSENT;
    visit_announce(v, TOPIC, "init");
    if (creates)
        ledger_expect_write(l, ITEM_GROUP, stamp, true);
    l->accepted |= creates && !is_new ? l->live.of[ITEM_GROUP] : 0;
    l->pieced |= creates && !is_new;
    gkv_status status = visit_write(v, GKV_INIT, ITEM_GROUP, stamp);
    if (creates ? !visit_succeeds(v, status, GKV_OK) : !visit_must_succeed(v, status))
        return false;
    if (is_new)
        ledger_confirm_write(l, ITEM_GROUP, stamp);
    l->live.of[ITEM_GROUP] &= ~ABSENT;
    return true;
}

/* One that is refused has either changed nothing or failed the run. */
static bool do_restore(visit *v)
{
    ledger *l = &v->life->ledger, before = *l;
    visit_announce(v, TOPIC, "restore");
    ledger_expect_restore(l);
    gkv_list *state;
    gkv_status status = gkv_restore(v->kv, &state);
    bool found = state != NULL;
    gkv_list_free(state);
    if (visit_succeeds(v, status, l->files_harmed ? GKV_E_DATA : GKV_OK)) {
        REQUIRE(found || !l->has_checkpoint, "a restore finds no checkpoint");
    } else if (v->struck || gkv_health(v->kv) != GKV_OK) {
        ledger_note_crash(l);
        return false;
    } else {
        census_note("judged", "a run that goes on after a failed restore");
    }
    contents seen;
    if (!visit_must_succeed(v, visit_survey(v, &seen)))
        return false;
    ledger_confirm_restore(l, &before, found, seen);
    return declare(v);
}

/* The room that a deleted key has left is taken, before a restore needs it back. */
static bool do_cramped_restore(visit *v)
{
    bool has_spare = v->life->ledger.live.of[ITEM_SPARE] != ABSENT;
    if (has_spare && !do_spare(v))
        return false;
    life_fill_memory(v->life);
    return do_restore(v);
}

static bool meet_intruder(visit *v)
{
    intrude_on(v);
    return !v->struck;
}

static bool meet_neighbour(visit *v)
{
    life_fill_memory(v->life);
    return true;
}

static bool be_suspended(visit *v)
{
    play_note_mishap("life", NULL, "all machines are suspended");
    kernel_suspend(between(&v->life->dice, TIMEOUT_US, 3 * TIMEOUT_US));
    return true;
}

static bool open_run(visit *v)
{
    ledger *l = &v->life->ledger, before = *l;
    bool replaces = one_in(&v->life->dice, ledger_may_be_beyond_repair(l, false) ? 4 : 16);
    visit_announce(v, TOPIC, replaces ? "open, with if_exists=replace" : "open");
    if (replaces)
        ledger_expect_removal(l);
    else
        ledger_expect_order(l, false);
    gkv_status status =
        visit_open(v, replaces ? "rank=0 size=1 if_exists=replace" : "rank=0 size=1");
    bool may_refuse = !replaces && ledger_may_be_beyond_repair(&before, false);
    if (!visit_succeeds(v, status, may_refuse ? GKV_E_DATA : GKV_OK)) {
        if (!v->struck)
            ledger_take_back(l, &before);
        return false;
    }
    contents seen;
    if (!visit_must_succeed(v, visit_survey(v, &seen)))
        return false;
    if (replaces) {
        ledger_confirm_removal(l);
        before = *l;
    }
    ledger_confirm_order(l, &before, false, v->told, seen);
    v->life->blank = 0;
    return true;
}

static void end_run(visit *v, bool well)
{
    if (well) {
        visit_announce(v, TOPIC, "close");
        if (visit_must_succeed(v, visit_close(v)))
            return;
    }
    if (v->kv)
        gkv_abort(v->kv, "it gives up");
    if (v->kv || v->struck)
        ledger_note_failed_run(&v->life->ledger);
    visit_close(v);
}

void *run_main(void *arg)
{
    static bool (*const steps[])(visit * v) = {
        do_round,      do_round,       do_round,      do_set,
        do_set,        do_set,         do_set,        do_spare,
        do_spare,      do_spare,       do_checkpoint, do_checkpoint,
        do_checkpoint, do_checkpoint,  do_restore,    do_cramped_restore,
        meet_intruder, meet_neighbour, be_suspended};
    visit *v = arg;
    dice *d = &v->life->dice;
    bool well = open_run(v) && declare(v);
    for (uint32_t left = between(d, 1, MOST_STEPS); well && left > 0; left--)
        well = PICK(d, steps)(v);
    end_run(v, well && !one_in(d, 8));
    return NULL;
}

void *publisher_main(void *arg)
{
    visit *v = arg;
    bool well = open_run(v) && declare(v);
    if (well) {
        fiber_sleep(16 * (uint64_t)v->life->latency_us); /* for a subscriber to be waiting */
        v->calls_to_live = v->dies_in_set;
    }
    end_run(v, well && do_set(v));
    return NULL;
}
