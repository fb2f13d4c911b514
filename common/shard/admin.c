#include "shard/admin.h"

#include "shard/checkpoint.h"
#include "shard/standing.h"

/* In version 1, an observer sends this ahead of its first write. */
gkv_status handle_establish(message *m, fault *err)
{
    job *j = m->job;
    if (!job_exists(j) && !j->is_view && m->from->rights.role >= GRANT_WRITE &&
        job_check_action(j, m->from, ACTION_WRITE, err) == GKV_OK) {
        job_rewrite_history(j, (history){.birth = m->frame->job_birth});
        j->slot.seat = m->from->seat;
        j->checkpoints.forgotten = false;
    }
    return GKV_OK;
}

gkv_status handle_drop(message *m, fault *err)
{
    job *j = m->job;
    TRY(job_check_action(j, m->from, ACTION_DROP, err));
    if (j->is_view || !job_is_known(j))
        return fault_set(err, GKV_E_NOT_FOUND, "there is no job '%s'", j->name);
    if (roster_speaks(&j->roster))
        log_info(j->shard->config.log, "job '%s' is dropped by %s", j->name, m->from->who.name);
    history stub = {.birth = j->birth_offer | 1, .incomplete = true};
    job_wipe(j);
    if (m->frame->flags & FLAG_KEEP)
        job_rewrite_history(j, stub);
    job_forget_checkpoints(j);
    if (j->shard->disk.send && m->from->seat.lane == 0)
        return job_erase_checkpoints(m, err);
    peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}

gkv_status handle_evict(message *m, fault *err)
{
    job *j = m->job;
    run *r = job_live_run(j);
    uint32_t rank = get_u32(&m->body);
    const char *reason = get_text(&m->body, FAULT_MESSAGE_BYTES);
    TRY(check_read(&m->body, "eviction", err));
    if (!r)
        return fault_set(err, GKV_E_NOT_FOUND, "job '%s' has no live run", j->name);
    fault why;
    if (rank == RANK_ANY) {
        fault_format(&why, GKV_E_ABORTED, "an operator (%s) aborted the run: %s", m->from->who.name,
                     reason);
        job_fail(j, &why);
    } else if (rank < r->size && !member_gone(&r->members[rank])) {
        fault_format(&why, GKV_E_LOST, "an operator (%s) evicted %s: %s", m->from->who.name,
                     run_name(r, rank).text, reason);
        roster_lose(&j->roster, rank, &why, j->shard->now_us);
    } else {
        return fault_set(err, GKV_E_NOT_FOUND, "the run of job '%s' has no rank %u", j->name, rank);
    }
    peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}
