/* An observer that only reads, across runs and tools, and may freeze or die at any moment. It may
 * be refused, but what it gets must be of one write, and not one that had been replaced before. */
#include "tests/sim/life/visit.h"

#define MOST_LOOKS 6

#define TOPIC "a watcher gets"

static gkv_status pull_group(visit *v, gkv_op how)
{
    ledger *l = &v->life->ledger;
    contents seen = {0};
    ledger_begin_watch(l);
    gkv_status status = visit_read(v, ITEM_GROUP, how, &seen);
    if (status == GKV_OK && !v->process.killed) {
        census_note(TOPIC, how.flags ? "keys that it has waited for" : "keys");
        visit_judge_read(v, seen, l->recent);
    }
    return status;
}

static gkv_status pull_next(visit *v)
{
    gkv_list *keys;
    gkv_status status = gkv_stat(v->kv, "a", one_in(&v->life->dice, 4), &keys);
    if (status != GKV_OK)
        return status;
    gkv_op how = {GKV_PULL, GKV_NEWER, .newer_than = gkv_list_key(keys, 0)->version};
    gkv_list_free(keys);
    return pull_group(v, how);
}

static gkv_status verify_checkpoints(visit *v)
{
    gkv_list *found;
    gkv_status status = gkv_checkpoints(v->kv, true, &found);
    if (status == GKV_OK)
        census_note(TOPIC, "a list of checkpoints");
    gkv_list_free(found);
    return status;
}

static gkv_status watch_job(visit *v)
{
    dice *d = &v->life->dice;
    gkv_status status = visit_open(v, "role=observer");
    for (int n = 0; n < MOST_LOOKS && v->kv && gkv_health(v->kv) == GKV_OK; n++) {
        uint32_t choice = below(d, 8);
        status = choice == 0  ? verify_checkpoints(v)
                 : choice < 3 ? pull_group(v, (gkv_op){GKV_PULL})
                              : pull_next(v);
        REQUIRE(status != GKV_E_PROTOCOL, "%s", gkv_error());
        fiber_sleep(any_scale(d, 8, 32 * v->life->latency_us));
    }
    return status;
}

static gkv_status watch_checkpoint(visit *v)
{
    contents seen;
    gkv_status status = visit_open(v, "role=observer checkpoint=latest");
    if (status == GKV_OK)
        status = visit_survey(v, &seen);
    if (status == GKV_OK && !v->process.killed) {
        census_note(TOPIC, "a checkpoint's keys");
        contents_judge(seen, v->life->ledger.ever_saved, "in a checkpoint");
    }
    return status;
}

static void *upset_watcher(void *arg)
{
    visit *v = arg;
    dice *d = &v->life->dice;
    fiber_wait(v->fiber, sim_now_us + any_scale(d, 100, 256 * v->life->latency_us));
    if (fiber_ended(v->fiber) || v->process.killed)
        return NULL;
    bool dies = one_in(d, 3);
    sim_say("MISHAP: %s %s", v->process.name, dies ? "is killed" : "freezes");
    census_note("life", dies ? "a watcher is killed" : "a watcher freezes");
    if (dies)
        process_kill(&v->process);
    else
        play_freeze(&v->process, d);
    return NULL;
}

void *watcher_main(void *arg)
{
    static process fate = {"fate"};
    visit *v = arg;
    dice *d = &v->life->dice;
    if (one_in(d, 2))
        fiber_start(&fate, upset_watcher, v);
    gkv_status status = one_in(d, 5) ? watch_checkpoint(v) : watch_job(v);
    REQUIRE(status != GKV_E_PROTOCOL, "%s", gkv_error());
    visit_close(v);
    return NULL;
}

void *subscriber_main(void *arg)
{
    visit *v = arg;
    gkv_status status = visit_open(v, "role=observer");
    for (int n = 0; n < MOST_LOOKS && status == GKV_OK; n++)
        status = pull_next(v);
    REQUIRE(status != GKV_E_PROTOCOL, "%s", gkv_error());
    visit_close(v);
    return NULL;
}
