#include "shard/checkpoint.h"

#include "shard/disk_requests.h"
#include "shard/round.h"

static gkv_status read_generation(message *m, generation *out, fault *err)
{
    *out = get_generation(&m->body);
    m->body.failed |= out->sequence == 0;
    return check_read(&m->body, "name of a checkpoint", err);
}

void job_drop_state_keys(job *j)
{
    fault why;
    fault_format(&why, GKV_E_NOT_FOUND, "it has been deleted");
    LIST_EACH (part, p, &j->keys, link)
        if (is_state_key(p->name))
            part_remove(p, &why);
    j->restoring.installed = (generation){0};
}

static gkv_status check_at_rest(const job *j, fault *err)
{
    LIST_EACH (open_round, r, &j->rounds, link)
        if (r->sealed)
            return fault_set(err, GKV_E_BUSY, "'%s' is in the middle of a round", r->part->name);
    return GKV_OK;
}

void job_release_written(job *j)
{
    LIST_EACH (disk_request, e, &j->checkpoints.requests, in_job)
        if (e->kind == DISK_WRITE)
            snapshot_release_written(e->snapshot);
}

static void note_outcome(job *j, generation g, const fault *outcome)
{
    checkpoints *c = &j->checkpoints;
    c->written = g;
    c->write_failure = *outcome;
    c->exist |= outcome->status == GKV_OK;
    c->failures += outcome->status != GKV_OK;
    if (outcome->status != GKV_OK)
        log_error(j->shard->config.log, "job '%s': %s", j->name, outcome->message);
}

static void after_writing(disk_request *e)
{
    checkpoints *c = &e->owner->checkpoints;
    budget_repay(e->owner->memory.budget, e->borrowed_bytes);
    c->borrowed_bytes -= e->borrowed_bytes;
    c->cramped -= e->borrowed_bytes == 0;
    note_outcome(e->owner, e->generation, &e->error);
}

/* With no room for the copies that updates would make, the updates wait instead. */
static void borrow_for_copies(job *j, disk_request *e)
{
    uint64_t bytes = snapshot_shared_bytes(e->snapshot) + 1;
    fault ignored;
    e->borrowed_bytes = budget_borrow(j->memory.budget, bytes, &ignored) == GKV_OK ? bytes : 0;
    j->checkpoints.borrowed_bytes += e->borrowed_bytes;
    j->checkpoints.cramped += e->borrowed_bytes == 0;
}

snapshot *job_snapshot(const job *j)
{
    snapshot *c = snapshot_take(&j->slot);
    if (c)
        c->last_run = j->roster.last_run_id;
    return c;
}

/* The answer comes at once. Whether it was written is for AWAIT to tell, to every rank. */
gkv_status handle_cut(message *m, fault *err)
{
    job *j = m->job;
    generation g;
    disk_request *e;
    TRY(read_generation(m, &g, err));
    TRY(check_at_rest(j, err));
    TRY(disk_request_for(m, DISK_WRITE, g, &e, err));
    if (!(e->snapshot = job_snapshot(j))) {
        disk_request_free(e);
        fault_format(err, GKV_E_MEMORY, "out of memory for a checkpoint");
        note_outcome(j, g, err);
        return err->status;
    }
    borrow_for_copies(j, e);
    job_drop_state_keys(j);
    e->asker = NULL;
    disk_request_send(e, after_writing);
    peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}

static gkv_status tell_outcome(const job *j, generation g, fault *err)
{
    if (!generation_equal(g, j->checkpoints.written))
        return fault_set(err, GKV_E_LOST, "the checkpoint was not taken on every server");
    return (*err = j->checkpoints.write_failure).status;
}

static void after_waiting(disk_request *e)
{
    tell_outcome(e->owner, e->generation, &e->error);
}

gkv_status handle_await(message *m, fault *err)
{
    generation g;
    disk_request *e;
    TRY(read_generation(m, &g, err));
    if (m->job->shard->disk.send && !m->job->checkpoints.borrowed_bytes &&
        !m->job->checkpoints.cramped) {
        TRY(tell_outcome(m->job, g, err));
        peer_reply(m->from, m->frame, NULL);
        return GKV_OK;
    }
    TRY(disk_request_for(m, DISK_WAIT, g, &e, err));
    disk_request_send(e, after_waiting);
    return GKV_OK;
}

/* Those who only look have queues of their own, so that they neither wait nor are waited for. */
gkv_status handle_catalog(message *m, fault *err)
{
    disk_request *e;
    TRY(disk_request_for(m, DISK_CATALOG, (generation){0}, &e, err));
    if (!m->from->run && !m->from->write.serial)
        e->queue = m->from;
    disk_request_send(e, NULL);
    return GKV_OK;
}

gkv_status handle_verify(message *m, fault *err)
{
    generation g;
    disk_request *e;
    TRY(read_generation(m, &g, err));
    TRY(disk_request_for(m, DISK_VERIFY, g, &e, err));
    e->queue = m->from;
    disk_request_send(e, NULL);
    return GKV_OK;
}

static void after_pruning(disk_request *e)
{
    writer_fini(&e->data);
}

static gkv_status prune(message *m, generation g, reader kept, fault *err)
{
    disk_request *e;
    TRY(disk_request_for(m, DISK_PRUNE, g, &e, err));
    put_bytes(&e->data, kept.data, kept.len);
    if (e->data.failed) {
        disk_request_free(e);
        return fault_no_memory(err);
    }
    m->job->checkpoints.marked &= g.run != UINT64_MAX;
    disk_request_send(e, after_pruning);
    return GKV_OK;
}

/* The leader prunes after every checkpoint, and keeps that one only if all shards have written it.
 */
static void note_verdict(job *j, generation g, reader kept)
{
    checkpoints *c = &j->checkpoints;
    if (!generation_equal(g, c->written) || c->write_failure.status != GKV_OK)
        return;
    if (generation_equal(get_generation(&kept), g))
        c->newest_s = shard_calendar_s(j->shard);
    else
        c->failures++;
}

gkv_status handle_prune(message *m, fault *err)
{
    generation g;
    TRY(read_generation(m, &g, err));
    note_verdict(m->job, g, m->body);
    return prune(m, g, m->body, err);
}

void job_forget_checkpoints(job *j)
{
    checkpoints *c = &j->checkpoints;
    c->exist = c->forgotten = false;
    c->failures = c->newest_s = 0;
    c->written = (generation){0};
    c->write_failure.status = GKV_OK;
}

checkpoint_record job_checkpoint_record(const job *j)
{
    const checkpoints *c = &j->checkpoints;
    return (checkpoint_record){c->failures, c->newest_s,
                               c->write_failure.status != GKV_OK ? c->write_failure.message : ""};
}

gkv_status job_erase_checkpoints(message *m, fault *err)
{
    return prune(m, (generation){UINT64_MAX, UINT32_MAX}, (reader){0}, err);
}

/* A job can do without. */
static void after_marking(disk_request *e)
{
    e->owner->checkpoints.marked &= e->error.status == GKV_OK;
    if (e->error.status != GKV_OK)
        log_warn(e->owner->shard->config.log, "job '%s': %s", e->job, e->error.message);
    e->error.status = GKV_OK;
}

gkv_status job_mark_held(message *m, fault *err)
{
    job *j = m->job;
    j->checkpoints.forgotten = false;
    if (!j->shard->disk.send || j->checkpoints.marked || m->from->seat.lane != 0) {
        peer_reply(m->from, m->frame, NULL);
        return GKV_OK;
    }
    disk_request *e;
    TRY(disk_request_for(m, DISK_MARK, (generation){0}, &e, err));
    j->checkpoints.marked = true;
    disk_request_send(e, after_marking);
    return GKV_OK;
}
