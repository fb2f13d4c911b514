#include "shard/saving.h"

#include "shard/checkpoint.h"
#include "shard/restore.h"

#include <string.h>

/* One that is only the place which a run's entry has made would hide that the job was lost. */
static bool is_worth_saving(const job *j)
{
    bool stand_in = j->checkpoints.forgotten && !j->slot.history.touched && list_empty(&j->keys);
    return job_exists(j) && !j->temporary && !j->is_view && !stand_in;
}

save_worth shard_save_worth(shard *s, const char *job_name)
{
    const job *j = job_find(s, job_name);
    if (!j || !is_worth_saving(j))
        return j && j->checkpoints.forgotten ? SAVES_NO_STAND_IN : SAVES_NOTHING;
    const history *h = &j->slot.history;
    return h->touched || h->incomplete || !list_empty(&j->keys) ? SAVES_JOB : SAVES_ENTRY;
}

gkv_status shard_save(shard *s, gkv_status (*write)(void *arg, disk_request *e), void *arg,
                      fault *err)
{
    gkv_status status = GKV_OK;
    LIST_EACH (job, j, &s->jobs, link) {
        if (!is_worth_saving(j))
            continue;
        disk_request e = {.kind = DISK_WRITE, .seat = j->slot.seat, .snapshot = job_snapshot(j)};
        memcpy(e.job, j->name, sizeof e.job);
        if ((e.snapshot ? write(arg, &e) : fault_no_memory(&e.error)) != GKV_OK) {
            *err = e.error;
            status = fault_prefix(err, "job '%s'", j->name);
        }
        snapshot_free(e.snapshot);
    }
    return status;
}

gkv_status shard_recall(shard *s, const stored_job *found, seat at, fault *err)
{
    job *j;
    TRY(job_obtain(s, found->name, false, &j, err));
    j->checkpoints.exist = found->has_checkpoints;
    j->checkpoints.newest_s = found->checkpoint_s;
    j->checkpoints.marked = found->has_mark;
    j->checkpoints.forgotten = found->has_mark || found->has_save;
    j->slot.seat = at;
    return GKV_OK;
}

gkv_status shard_make_room(shard *s, const char *job_name, uint64_t bytes, fault *err)
{
    job *j;
    TRY(job_obtain(s, job_name, false, &j, err));
    return restore_reserve(j, bytes, err);
}

gkv_status shard_revive(shard *s, const char *job_name, snapshot *saved, fault *err)
{
    job *j;
    TRY(job_obtain(s, job_name, false, &j, err));
    j->slot.seat = saved->seat;
    TRY(job_install(j, saved, err));
    j->checkpoints.forgotten = false;
    j->roster.last_run_id = saved->last_run;
    job_rewrite_history(j, saved->history);
    if (saved->history.failed)
        fault_format(&j->roster.failure, GKV_E_LOST,
                     "its last run had not ended well when the daemon stopped");
    return GKV_OK;
}
