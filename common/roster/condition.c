#include "roster/condition.h"

#include "base/text.h"

#include <string.h>

/* Whether the slot has anything of the job, beyond the place that a run's entry makes for it. */
static bool report_holds_job(const slot_report *report)
{
    return report->birth && (report->keys || report->touched || report->witnessed);
}

static void add_report(slot_report *all, const slot_report *one)
{
    all->keys += one->keys;
    all->clean &= one->clean;
    all->touched |= one->touched;
    all->durable &= one->durable;
    all->last_id = max_u64(all->last_id, one->last_id);
    all->witnessed = max_u64(all->witnessed, one->witnessed);
    all->running |= one->running;
    all->written |= one->written;
    all->has_checkpoints |= one->has_checkpoints;
    all->forgotten |= one->forgotten;
    all->incomplete |= one->incomplete;
    if (!*all->unfinished)
        memcpy(all->unfinished, one->unfinished, sizeof all->unfinished);
}

/* Of a job that some slot holds. */
static condition_kind compare_slots(condition *c, const slot_report *reports, size_t count)
{
    for (c->culprit = 0; c->culprit < count; c->culprit++)
        if (reports[c->culprit].birth != reports[c->witness].birth)
            return JOB_PARTLY_LOST;
    for (c->culprit = 0; c->culprit < count; c->culprit++)
        if (reports[c->culprit].joined < c->all.witnessed)
            return JOB_STALE;
    c->culprit = 0;
    if (!c->all.clean && c->all.has_checkpoints)
        return JOB_FAILED_AFTER_CHECKPOINT;
    return *c->all.unfinished ? JOB_INTERRUPTED : c->all.clean ? JOB_AT_REST : JOB_FAILED;
}

condition condition_of(const slot_report *reports, size_t count)
{
    condition c = {.all = {.birth = reports->birth,
                           .clean = true,
                           .durable = true,
                           .birth_offer = reports->birth_offer}};
    bool held = false;
    for (size_t i = 0; i < count; i++) {
        const slot_report *one = &reports[i];
        if (report_holds_job(one) && (!held || one->witnessed > c.all.witnessed))
            c.witness = i;
        held |= report_holds_job(one);
        add_report(&c.all, one);
        c.all.birth = one->birth == c.all.birth ? one->birth : 0;
    }
    c.beneath = c.all.incomplete && !c.all.written ? JOB_INCOMPLETE
                : held                             ? compare_slots(&c, reports, count)
                : c.all.has_checkpoints            ? JOB_ON_DISK
                : c.all.forgotten                  ? JOB_LOST
                                                   : JOB_ABSENT;
    c.kind = c.all.running ? JOB_RUNNING : c.all.written ? JOB_BEING_WRITTEN : c.beneath;
    return c;
}

verdict condition_verdict(condition_kind kind, job_action action)
{
    enum {
        GO = VERDICT_GO,
        WAIT = VERDICT_WAIT,
        NO = VERDICT_REFUSE,
        EMPTY = VERDICT_ROLL_BACK_OR_EMPTY,
        MEND = VERDICT_ROLL_BACK_OR_MEND,
        BACK = VERDICT_ROLL_BACK_OR_REFUSE,
    };
    // clang-format off
    static const uint8_t verdicts[CONDITION_COUNT][ACTION_COUNT] = {
        /*                               open   read write checkpoint recover drop */
        [JOB_ABSENT] =                  {EMPTY, GO,  GO,   NO,        NO,     GO},
        [JOB_LOST] =                    {EMPTY, GO,  GO,   NO,        EMPTY,  GO},
        [JOB_ON_DISK] =                 {EMPTY, GO,  NO,   NO,        EMPTY,  GO},
        [JOB_AT_REST] =                 {GO,    GO,  GO,   GO,        GO,     GO},
        [JOB_RUNNING] =                 {WAIT,  GO,  NO,   NO,        NO,     NO},
        [JOB_BEING_WRITTEN] =           {WAIT,  GO,  NO,   NO,        NO,     NO},
        [JOB_INTERRUPTED] =             {NO,    GO,  GO,   NO,        MEND,   GO},
        [JOB_INCOMPLETE] =              {NO,    NO,  NO,   NO,        NO,     GO},
        [JOB_FAILED] =                  {MEND,  GO,  GO,   NO,        MEND,   GO},
        [JOB_FAILED_AFTER_CHECKPOINT] = {MEND,  GO,  NO,   NO,        MEND,   GO},
        [JOB_PARTLY_LOST] =             {BACK,  NO,  NO,   NO,        BACK,   GO},
        [JOB_STALE] =                   {BACK,  NO,  NO,   NO,        BACK,   GO},
    };
    // clang-format on
    return verdicts[kind][action];
}

/* Those who would roll back are refused only if there is no checkpoint to go back to. */
static const char *remedy_for_loss(job_action action)
{
    return action == ACTION_OPEN || action == ACTION_RECOVER
               ? "if the servers and their --data-dir are right, load a dump with --force, or "
                 "start afresh with if_exists=replace"
               : "if the job has a checkpoint, the next run or 'gradkv recover' goes back to that, "
                 "and checkpoint=latest reads it now";
}

gkv_status condition_explain(const condition *c, job_action action, const condition_names *names,
                             fault *err)
{
    const char *job = names->job;
    switch (c->kind) {
    case JOB_RUNNING:
        return fault_set(err, GKV_E_BUSY,
                         "job '%s' has a live run, and can be changed only between runs: wait for "
                         "it, or end it with 'gradkv abort'",
                         job);
    case JOB_BEING_WRITTEN:
        return fault_set(err, GKV_E_BUSY, "another observer is writing to job '%s': wait for it",
                         job);
    case JOB_LOST:
        return fault_set(err, GKV_E_DATA,
                         "job '%s' was lost when its servers crashed, and has no checkpoint", job);
    case JOB_ON_DISK:
        return fault_set(err, GKV_E_DATA,
                         "job '%s' is only on disk: 'gradkv recover' loads its newest checkpoint, "
                         "as the next run would, and checkpoint=latest reads that",
                         job);
    case JOB_INTERRUPTED:
        return fault_set(
            err, GKV_E_DATA,
            "a write to job '%s' was interrupted, at key '%s' or others: set those keys "
            "again, as by the same import, or let 'gradkv recover' %s",
            job, c->all.unfinished,
            c->all.has_checkpoints ? "go back to the newest checkpoint"
                                   : "accept them, half written as they may be");
    case JOB_INCOMPLETE:
        return fault_set(err, GKV_E_DATA,
                         "job '%s' is incomplete, since its load was interrupted: load it again, "
                         "with --force",
                         job);
    case JOB_FAILED:
        return fault_set(err, GKV_E_DATA,
                         "the last run of job '%s' failed, maybe in the middle of a round: 'gradkv "
                         "recover' accepts what it left, as the next run would",
                         job);
    case JOB_FAILED_AFTER_CHECKPOINT:
        return fault_set(err, GKV_E_DATA,
                         "the last run of job '%s' failed, so the next goes back to a checkpoint "
                         "and would discard this: 'gradkv recover' goes back now",
                         job);
    case JOB_PARTLY_LOST:
        return fault_set(err, GKV_E_DATA,
                         "server %s has lost its part of job '%s', or has another than the one "
                         "that server %s holds: %s",
                         names->culprit, job, names->witness, remedy_for_loss(action));
    case JOB_STALE:
        return fault_set(err, GKV_E_DATA,
                         "server %s has an older copy of job '%s' than server %s: %s",
                         names->culprit, job, names->witness, remedy_for_loss(action));
    default:
        return fault_set(err, GKV_E_NOT_FOUND, "there is no job '%s'", job);
    }
}

gkv_status condition_check(const condition *c, job_action action, const condition_names *names,
                           fault *err)
{
    return condition_verdict(c->kind, action) == VERDICT_REFUSE
               ? condition_explain(c, action, names, err)
               : GKV_OK;
}
