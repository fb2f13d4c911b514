#include "tests/sim/life/ledger.h"

#include "tests/sim/census.h"
#include "tests/sim/os/kernel.h"

#include <inttypes.h>

static const contents nothing = {{ABSENT, ABSENT}};

static void widen(contents *c, contents more)
{
    for (item i = 0; i < ITEM_COUNT; i++)
        c->of[i] |= more.of[i];
    c->mixed |= more.mixed;
}

static void allow(ledger *l, contents more)
{
    widen(&l->live, more);
    widen(&l->recent, l->live);
}

void contents_judge(contents seen, contents allowed, const char *where)
{
    static const char *const names[] = {"group", "spare key"};
    for (item i = 0; i < ITEM_COUNT; i++)
        REQUIRE(!(seen.of[i] & ~allowed.of[i]),
                "%s, the %s has the stamps 0x%" PRIx64 ", but may have only 0x%" PRIx64, where,
                names[i], seen.of[i], allowed.of[i]);
    REQUIRE(!seen.mixed || allowed.mixed, "%s, the group is a mix of the stamps 0x%" PRIx64, where,
            seen.of[ITEM_GROUP]);
}

void ledger_init(ledger *l)
{
    *l = (ledger){.live = nothing};
}

stamps ledger_new_stamp(ledger *l)
{
    REQUIRE(++l->last_stamp < 64, "too many writes");
    return (stamps)1 << l->last_stamp;
}

void ledger_take_back(ledger *l, const ledger *before)
{
    contents recent = l->recent;
    *l = *before;
    l->recent = recent;
}

void ledger_begin_watch(ledger *l)
{
    l->recent = l->live;
}

contents ledger_restorable(const ledger *l)
{
    return l->files_harmed ? l->ever_saved : l->saved;
}

/* ---- Mishaps ---- */

void ledger_note_failed_run(ledger *l)
{
    l->failed = true;
    l->owed = false;
}

void ledger_note_interruption(ledger *l, item what)
{
    l->interrupted |= 1U << what;
}

void ledger_note_crash(ledger *l)
{
    l->damaged = true;
    l->owed = l->surely_incomplete = false;
}

void ledger_note_harmed_files(ledger *l)
{
    ledger_note_crash(l);
    l->files_harmed = true;
    l->has_checkpoint = false;
}

void ledger_note_amnesia(ledger *l)
{
    allow(l, nothing);
}

bool ledger_may_be_upset(const ledger *l)
{
    return l->failed || l->damaged || l->interrupted || l->incomplete;
}

bool ledger_may_be_beyond_repair(const ledger *l, bool recovers)
{
    return (l->damaged && !l->has_checkpoint) || l->incomplete || (l->interrupted && !recovers);
}

/* ---- Writes ---- */

/* Only a run's write may be left half done, and then be taken over without a refusal. */
void ledger_expect_write(ledger *l, item what, stamps stamp, bool by_run)
{
    contents more = {.mixed = by_run && what == ITEM_GROUP};
    more.of[what] = stamp;
    allow(l, more);
    l->accepted |= l->pieced && what == ITEM_GROUP ? stamp : 0;
}

void ledger_confirm_write(ledger *l, item what, stamps stamp)
{
    l->pieced &= what != ITEM_GROUP;
    l->live.of[what] = stamp;
    l->live.mixed &= what != ITEM_GROUP;
    l->interrupted &= ~(1U << what);
}

static void judge_emptying(const ledger *l)
{
    census_note("judged", "a loss that was reported");
    REQUIRE(l->damaged, "the job is emptied, though no server has lost anything");
    REQUIRE(!l->has_checkpoint, "the job is emptied, though it has a checkpoint");
}

void ledger_confirm_admission(ledger *l, warnings told)
{
    if (told.emptied) {
        judge_emptying(l);
        l->live = nothing;
    }
    l->damaged = false;
    l->owed = true;
}

/* ---- Checkpoints ---- */

void ledger_expect_checkpoint(ledger *l)
{
    widen(&l->saved, l->live);
    widen(&l->ever_saved, l->live);
}

void ledger_confirm_checkpoint(ledger *l)
{
    l->saved = l->live;
    l->has_checkpoint = true;
    l->files_harmed = false;
}

/* A key that the checkpoint lacks stays if it has never been updated. */
static contents after_restore(const ledger *l)
{
    contents c = ledger_restorable(l);
    c.mixed |= (c.of[ITEM_GROUP] & ABSENT) != 0;
    for (item i = 0; i < ITEM_COUNT; i++)
        c.of[i] |= c.of[i] & ABSENT ? l->live.of[i] : 0;
    return c;
}

static void accept_mix(ledger *l)
{
    l->accepted |= l->live.mixed ? l->live.of[ITEM_GROUP] : 0;
}

void ledger_expect_restore(ledger *l)
{
    allow(l, after_restore(l));
}

void ledger_confirm_restore(ledger *l, const ledger *before, bool found, contents seen)
{
    contents_judge(seen, found ? after_restore(before) : before->live,
                   found ? "after a restore" : "after a restore that did nothing");
    l->live = seen;
    accept_mix(l);
}

/* ---- Putting in order ---- */

void ledger_expect_order(ledger *l, bool recovers)
{
    if (!ledger_may_be_upset(l))
        return;
    l->live.mixed |= recovers && l->interrupted;
    accept_mix(l);
    allow(l, ledger_restorable(l));
    if (l->damaged)
        allow(l, nothing);
    l->owed = false;
}

void ledger_confirm_order(ledger *l, const ledger *before, bool recovers, warnings told,
                          contents seen)
{
    bool takes_over = recovers && before->interrupted;
    REQUIRE(!before->surely_incomplete, "a job that is half loaded passes for whole");
    if (told.rolled_back) {
        census_note("judged", "a rollback");
        REQUIRE(ledger_may_be_upset(before), "a job that is in order is rolled back");
        REQUIRE(!before->owed || takes_over, "a write was accepted, only to be rolled back");
        contents_judge(seen, ledger_restorable(before), "after a rollback");
    } else if (told.emptied) {
        judge_emptying(before);
        contents_judge(seen, nothing, "after a reported loss");
    } else {
        census_note("judged", "a job that goes on as it was");
        contents allowed = before->live;
        allowed.mixed |= takes_over;
        contents_judge(seen, allowed, "with no word of a loss");
    }
    l->live = seen;
    l->failed = l->damaged = l->incomplete = false;
    l->interrupted = 0;
}

/* ---- Removal ---- */

void ledger_expect_removal(ledger *l)
{
    ledger_note_harmed_files(l);
    allow(l, nothing);
}

void ledger_confirm_removal(ledger *l)
{
    *l = (ledger){l->last_stamp, nothing, .ever_saved = l->ever_saved, .recent = l->recent,
                  .accepted = l->accepted};
}
