/* Work that is done in steps, each of bounded length.
 *
 * While a job has a chore its frames wait, so to its own clients the work takes effect at one
 * instant. Other jobs are served between the steps, and so are heartbeats. */
#pragma once

#include "shard/job.h"

/* What a step may take, in elements. An id costs so many beside its row. */
#define STEP_ELEMS (2 * MIB)
#define ID_ELEMS 64

typedef struct chore {
    list link;

    /* GKV_E_PENDING if there is more to do. Otherwise it may have freed the chore. */
    gkv_status (*step)(struct chore *c, fault *err);
} chore;

/* Takes the first step now, unless other chores come before it. The failure of a later step ends
 * the run. To call a chore off, unlink it. */
gkv_status chore_start(job *j, chore *c, fault *err);

/* Takes one step of the job's first chore. */
void chores_step(job *j);

/* Has shard_work() look at the job. */
void job_wake(job *j);
