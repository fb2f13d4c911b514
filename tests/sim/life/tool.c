/* An observer that comes between runs, whatever condition the job is in, and does a few errands. */
#include "tests/sim/life/visit.h"

#define MOST_ERRANDS 3

#define TOPIC "a tool's call"

static gkv_status refusal_if(bool fair)
{
    return fair ? GKV_E_DATA : GKV_OK;
}

/* Whether the job may not be there at all. */
static bool may_be_absent(const ledger *l)
{
    return l->damaged || (l->live.of[ITEM_GROUP] & l->live.of[ITEM_SPARE] & ABSENT);
}

/* For the calls that need a job. */
static gkv_status excuse(const ledger *l, gkv_status status, bool may_refuse)
{
    return status == GKV_E_NOT_FOUND && may_be_absent(l) ? status : refusal_if(may_refuse);
}

static bool write_item(visit *v, item what, stamps stamp)
{
    ledger *l = &v->life->ledger, before = *l;
    ledger_expect_write(l, what, stamp, false);
    gkv_status status = visit_write(v, GKV_SET, what, stamp);
    bool nothing_to_delete = status == GKV_E_NOT_FOUND && stamp == ABSENT &&
                             (before.live.of[what] & ABSENT || l->damaged);
    if (visit_succeeds(v, status,
                       nothing_to_delete ? status
                                         : refusal_if(l->failed || l->damaged || l->incomplete))) {
        ledger_confirm_admission(l, v->told);
        ledger_confirm_write(l, what, stamp);
        v->life->blank = 0;
        return true;
    }
    if (!v->struck && status != GKV_E_MEMORY) {
        ledger_take_back(l, &before);
        return false;
    }
    /* The job may have been begun anew, with a warning to this tool alone. */
    if (l->damaged && !l->has_checkpoint)
        ledger_note_amnesia(l);
    ledger_note_interruption(l, what);
    l->live.mixed |= status == GKV_E_MEMORY && what == ITEM_GROUP;
    return false;
}

static void set_group(visit *v)
{
    visit_announce(v, TOPIC, "set");
    write_item(v, ITEM_GROUP, ledger_new_stamp(&v->life->ledger));
}

static void change_spare(visit *v)
{
    bool deletes = one_in(&v->life->dice, 3);
    visit_announce(v, TOPIC, deletes ? "delete" : "set");
    write_item(v, ITEM_SPARE, deletes ? ABSENT : ledger_new_stamp(&v->life->ledger));
}

static void take_checkpoint(visit *v)
{
    ledger *l = &v->life->ledger, before = *l;
    visit_announce(v, TOPIC, "checkpoint");
    ledger_expect_checkpoint(l);
    gkv_status status = gkv_checkpoint(v->kv, NULL, 0, 0, NULL);
    if (visit_succeeds(v, status, excuse(l, status, ledger_may_be_upset(l))))
        ledger_confirm_checkpoint(l);
    else if (!v->struck)
        ledger_take_back(l, &before);
}

static void recover(visit *v)
{
    ledger *l = &v->life->ledger, before = *l;
    visit_announce(v, TOPIC, "recover");
    ledger_expect_order(l, true);
    gkv_status status = gkv_recover(v->kv);
    contents seen;
    if (!visit_succeeds(v, status, excuse(&before, status, ledger_may_be_beyond_repair(l, true)))) {
        if (!v->struck)
            ledger_take_back(l, &before);
    } else if (visit_succeeds(v, visit_survey(v, &seen), GKV_OK)) {
        ledger_confirm_order(l, &before, true, v->told, seen);
        v->life->blank = 0;
    }
    if (v->struck && ledger_may_be_upset(l))
        ledger_note_crash(l); /* some slots may have been emptied, and not yet filled */
}

static void drop(visit *v)
{
    ledger *l = &v->life->ledger;
    bool may_miss = may_be_absent(l);
    visit_announce(v, TOPIC, "drop");
    ledger_expect_removal(l);
    if (visit_succeeds(v, gkv_drop(v->kv), may_miss ? GKV_E_NOT_FOUND : GKV_OK))
        ledger_confirm_removal(l);
}

/* As `gradkv load` does. */
static void load(visit *v)
{
    ledger *l = &v->life->ledger;
    visit_announce(v, TOPIC, "begin_replace");
    ledger_expect_removal(l);
    l->incomplete = true;
    if (!visit_must_succeed(v, gkv_begin_replace(v->kv)))
        return;
    ledger_confirm_removal(l);
    l->incomplete = l->surely_incomplete = true;
    if (one_in(&v->life->dice, 2))
        intrude_on(v);
    for (item what = 0; what < ITEM_COUNT; what++) {
        visit_announce(v, TOPIC, "set, while it replaces");
        if (v->struck || !write_item(v, what, ledger_new_stamp(l))) {
            visit_close(v);
            return;
        }
    }
    visit_announce(v, TOPIC, "end_replace");
    l->surely_incomplete = false;
    if (visit_must_succeed(v, gkv_end_replace(v->kv)))
        l->incomplete = false;
    else
        l->interrupted = (1U << ITEM_COUNT) - 1;
}

static void look(visit *v)
{
    const ledger *l = &v->life->ledger;
    item what = one_in(&v->life->dice, 3) ? ITEM_SPARE : ITEM_GROUP;
    visit_announce(v, TOPIC, "pull");
    contents seen = {0};
    gkv_status status = visit_read(v, what, (gkv_op){GKV_PULL}, &seen);
    bool may_miss = status == GKV_E_NOT_FOUND && (l->damaged || l->live.of[what] & ABSENT);
    if (visit_succeeds(v, status,
                       may_miss ? status : refusal_if(ledger_may_be_upset(l) || l->live.mixed)))
        visit_judge_read(v, seen, l->live);
}

static void read_checkpoint(visit *v)
{
    const ledger *l = &v->life->ledger;
    visit_announce(v, TOPIC, "open, with checkpoint=latest");
    gkv_status status = visit_open(v, "role=observer checkpoint=latest");
    bool may_miss = status == GKV_E_NOT_FOUND && !l->has_checkpoint;
    contents seen;
    if (visit_succeeds(v, status, may_miss ? status : refusal_if(l->files_harmed)) &&
        visit_succeeds(v, visit_survey(v, &seen), GKV_OK)) {
        census_note("judged", "a checkpoint's files");
        contents_judge(seen, ledger_restorable(l), "in the newest checkpoint");
    }
}

void *tool_main(void *arg)
{
    static void (*const errands[])(visit * v) = {
        set_group,
        set_group,
        set_group,
        set_group,
        change_spare,
        change_spare,
        take_checkpoint,
        take_checkpoint,
        take_checkpoint,
        recover,
        recover,
        look,
        look,
        load,
        load,
        drop,
    };
    visit *v = arg;
    dice *d = &v->life->dice;
    if (one_in(d, 8))
        read_checkpoint(v);
    else if (visit_must_succeed(v, visit_open(v, "role=observer")))
        for (uint32_t left = between(d, 1, MOST_ERRANDS); left > 0 && v->kv && !v->struck; left--)
            PICK(d, errands)(v);
    visit_close(v);
    return NULL;
}

/* ---- Intruders ---- */

static gkv_status try_to_write(visit *v)
{
    switch (below(&v->life->dice, 6)) {
    case 0:
        return gkv_checkpoint(v->kv, NULL, 0, 0, NULL);
    case 1:
        return gkv_recover(v->kv);
    case 2:
        return gkv_drop(v->kv);
    case 3:
        return gkv_begin_replace(v->kv);
    case 4:
        return gkv_check_writable(v->kv);
    default:
        return visit_write(v, GKV_SET, ITEM_GROUP, ledger_new_stamp(&v->life->ledger));
    }
}

static void *intruder_main(void *arg)
{
    visit *v = arg;
    gkv_status status = visit_open(v, "role=observer");
    if (status == GKV_OK)
        status = try_to_write(v);
    REQUIRE(status == GKV_E_BUSY, "a tool gets %s from a job that is in use: %s",
            gkv_status_name(status), status == GKV_OK ? "" : gkv_error());
    visit_close(v);
    return NULL;
}

void intrude_on(visit *holder)
{
    if (!holder->doom) /* it might let go of the job at any moment */
        fiber_join(visit_start(holder->life, "pest", intruder_main)->fiber);
}
