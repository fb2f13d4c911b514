/* Work that is done in steps, each of bounded length. */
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

gkv_status chore_start(job *j, chore *c, fault *err);
