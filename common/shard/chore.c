#include "shard/chore.h"

void job_wake(job *j)
{
    shard *s = j->shard;
    if (list_empty(&j->in_busy))
        list_append(&s->busy, &j->in_busy);
    if (s->wake)
        s->wake(s->wake_arg);
}

gkv_status chore_start(job *j, chore *c, fault *err)
{
    gkv_status status = list_empty(&j->chores) ? c->step(c, err) : GKV_E_PENDING;
    if (status != GKV_E_PENDING)
        return status;
    list_append(&j->chores, &c->link);
    job_wake(j);
    return GKV_OK;
}

void chores_step(job *j)
{
    chore *c = LIST_POP(&j->chores, chore, link);
    fault why;
    gkv_status status = c->step(c, &why);
    if (status == GKV_E_PENDING)
        list_append(j->chores.next, &c->link);
    else if (status != GKV_OK)
        job_fail(j, &why);
    if (list_empty(&j->chores))
        roster_settle(&j->roster, j->shard->now_us);
}
