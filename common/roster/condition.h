/* What condition a job is in, and what may be done with it.
 *
 * Every way into a job asks here: a client with the reports of all the slots, and a shard with its
 * own. docs/failures.md shows the table. */
#pragma once

#include "wire/messages.h"

typedef enum condition_kind {
    JOB_ABSENT,
    JOB_LOST,    /* only the data directories remember that it was there */
    JOB_ON_DISK, /* it has checkpoints, and nothing in memory */
    JOB_AT_REST,
    JOB_RUNNING,
    JOB_BEING_WRITTEN, /* by an observer */
    JOB_INTERRUPTED,   /* in the middle of that */
    JOB_INCOMPLETE,    /* likewise, when it was replacing the whole job */
    JOB_FAILED,
    JOB_FAILED_AFTER_CHECKPOINT,
    JOB_PARTLY_LOST,
    JOB_STALE, /* a slot is an old copy */
    CONDITION_COUNT,
} condition_kind;

typedef struct condition {
    condition_kind kind;
    condition_kind beneath;  /* the same, but for a live run or writer */
    size_t culprit, witness; /* the reports that show it: what is lost or old, and what is not */
    slot_report all;         /* the sum of the reports */
} condition;

condition condition_of(const slot_report *reports, size_t count);

/* All but the first are an observer's. */
typedef enum job_action {
    ACTION_OPEN,
    ACTION_READ,
    ACTION_WRITE,
    ACTION_CHECKPOINT,
    ACTION_RECOVER,
    ACTION_DROP,
    ACTION_COUNT,
} job_action;

typedef enum verdict {
    VERDICT_GO,
    VERDICT_WAIT,
    VERDICT_REFUSE,

    /* To the newest checkpoint. Failing that the job starts empty, goes on from what it holds, or
     * is refused, unless it had never been updated. */
    VERDICT_ROLL_BACK_OR_EMPTY,
    VERDICT_ROLL_BACK_OR_MEND,
    VERDICT_ROLL_BACK_OR_REFUSE,
} verdict;

verdict condition_verdict(condition_kind kind, job_action action);

/* For messages: the job's name, and those of the servers of the culprit and the witness. */
typedef struct condition_names {
    const char *job, *culprit, *witness;
} condition_names;

/* Says what is the matter, and what can be done about it. Never GKV_OK. */
gkv_status condition_explain(const condition *c, job_action action, const condition_names *names,
                             fault *err);

/* The same if the verdict is a refusal, and otherwise GKV_OK. */
gkv_status condition_check(const condition *c, job_action action, const condition_names *names,
                           fault *err);
