/* Counts in which conditions the library has found jobs, and what it meant to do with them. */
#include "roster/condition.h"
#include "tests/sim/census.h"
#include "tests/sim/os/kernel.h"

REAL(verdict, condition_verdict, condition_kind kind, job_action action);

STAND_IN(verdict, condition_verdict, condition_kind kind, job_action action)
{
    static const char *const actions[ACTION_COUNT] = {
        [ACTION_OPEN] = "a run opens a job",
        [ACTION_READ] = "a tool reads a job",
        [ACTION_WRITE] = "a tool writes a job",
        [ACTION_CHECKPOINT] = "a tool checkpoints a job",
        [ACTION_RECOVER] = "a tool recovers a job",
        [ACTION_DROP] = "a tool drops or replaces a job",
    };
    static const char *const conditions[CONDITION_COUNT] = {
        [JOB_ABSENT] = "absent",
        [JOB_LOST] = "lost",
        [JOB_ON_DISK] = "on disk",
        [JOB_AT_REST] = "at rest",
        [JOB_RUNNING] = "running",
        [JOB_BEING_WRITTEN] = "being written",
        [JOB_INTERRUPTED] = "interrupted",
        [JOB_INCOMPLETE] = "incomplete",
        [JOB_FAILED] = "failed",
        [JOB_FAILED_AFTER_CHECKPOINT] = "failed after a checkpoint",
        [JOB_PARTLY_LOST] = "partly lost",
        [JOB_STALE] = "stale",
    };
    census_note(actions[action], conditions[kind]);
    return real_condition_verdict(kind, action);
}
