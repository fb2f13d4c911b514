#include "shard/job.h"

#include "base/text.h"
#include "shard/checkpoint.h"
#include "shard/members.h"
#include "shard/part.h"
#include "shard/restore.h"

#include <stdlib.h>
#include <string.h>

static gkv_status job_new(shard *s, const char *name, list *before, job **out, fault *err)
{
    if (s->job_count == MAX_JOBS)
        return fault_set(err, GKV_E_MEMORY, "the server has its limit of %d jobs: drop some",
                         MAX_JOBS);
    job *j = calloc(1, sizeof *j);
    if (j && s->config.budget_open)
        j->memory.budget = s->config.budget_open(s->config.budget_arg, name);
    if (!j || (s->config.budget_open && !j->memory.budget)) {
        free(j);
        return fault_no_memory(err);
    }
    j->shard = s;
    text_copy(j->name, sizeof j->name, name);
    slot_init(&j->slot, &s->tools, &j->memory, s->config.tap);
    roster_init(&j->roster, &(roster_config){&job_roster_ops, s->config.log, j->name, &j->slot.seat,
                                             s->clock_origin_us});
    list_init(&j->keys);
    list_init(&j->collectives);
    list_init(&j->rounds);
    list_init(&j->waiters);
    list_init(&j->writers);
    list_init(&j->waited_on);
    list_init(&j->chores);
    list_init(&j->backlogs);
    list_init(&j->in_busy);
    list_init(&j->viewing.queue);
    list_init(&j->checkpoints.requests);
    shelf_init(j);
    list_append(before, &j->link);
    s->job_count++;
    *out = j;
    return GKV_OK;
}

job *job_find(const shard *s, const char *name)
{
    LIST_EACH (job, j, &s->jobs, link)
        if (!j->is_view && strcmp(j->name, name) == 0)
            return j;
    return NULL;
}

gkv_status job_obtain(shard *s, const char *name, bool is_view, job **out, fault *err)
{
    if (!is_view && (*out = job_find(s, name)))
        return GKV_OK;
    job *after = LIST_HEAD_OF(&s->jobs, job, link);
    while (after && strcmp(after->name, name) <= 0)
        after = LIST_AFTER(&s->jobs, after, job, link);
    TRY(job_new(s, name, after ? &after->link : &s->jobs, out, err));
    (*out)->is_view = (*out)->memory.borrows = is_view;
    return GKV_OK;
}

void job_unuse(job *j)
{
    if (--j->users == 0 && (j->is_view || !job_is_known(j)))
        job_free(j);
}

void job_wipe(job *j)
{
    fault why;
    fault_format(&why, GKV_E_NOT_FOUND, "job '%s' has been removed", j->name);
    parts_remove(&j->collectives, &why);
    parts_remove(&j->keys, &why);
    map_fini(&j->parts);
    restore_call_off(j);
    account_trim(&j->memory);
    job_rewrite_history(j, (history){0});
    j->restoring.installed = (generation){0};
    j->temporary = false;
    j->roster.failure.status = GKV_OK;
    j->slot.totals.evicted_rows = 0;
    j->stats = (job_stats){0};
}

void job_free(job *j)
{
    job_wipe(j);
    shelf_clear(j);
    slot_fini(&j->slot);
    roster_fini(&j->roster);
    if (j->memory.budget)
        j->shard->config.budget_close(j->shard->config.budget_arg, j->memory.budget);
    list_remove(&j->in_busy);
    list_remove(&j->link);
    j->shard->job_count--;
    free(j);
}

gkv_status job_apply(job *j, const change *c, fault *err)
{
    job_release_written(j);
    return slot_apply(&j->slot, c, err);
}

void job_note(job *j, const change *c)
{
    fault unused;
    slot_apply(&j->slot, c, &unused);
}

void job_rewrite_history(job *j, history h)
{
    job_note(j, &(change){CHANGE_HISTORY, .history = &h});
}

job_stats job_get_stats(const job *j)
{
    job_stats stats = j->stats;
    stats.stored = j->slot.totals;
    stats.memory_bytes = j->memory.stored_bytes + j->memory.working_bytes +
                         j->shelf.press.memory.stored_bytes + j->slot.journals.bytes;
    return stats;
}
