#include "shard/chore.h"

gkv_status chore_start(job *j, chore *c, fault *err)
{
    (void)j;
    gkv_status status;
    while ((status = c->step(c, err)) == GKV_E_PENDING)
        continue;
    return status;
}
