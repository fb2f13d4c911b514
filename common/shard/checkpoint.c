#include "shard/checkpoint.h"

#include "base/text.h"
#include "shard/round.h"

#include <stdlib.h>
#include <string.h>

#define MOST_DISK_REQUESTS 16 /* of one peer */

static bool same_generation(generation a, generation b)
{
    return generation_compare(a, b) == 0;
}

void shard_use_disk(shard *s, disk a)
{
    s->disk = a;
}

static void address_request(disk_request *e, disk_task kind, const job *j, const seat *at,
                            generation g)
{
    *e = (disk_request){.kind = kind, .seat = *at, .generation = g};
    memcpy(e->job, j->name, sizeof e->job);
}

static gkv_status request_new(const message *m, disk_task kind, generation g, disk_request **out,
                              fault *err)
{
    job *j = m->job;
    if (!j->shard->disk.send)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "a server has nowhere to keep checkpoints: give gradkvd --data-dir, or in "
                         "allreduce mode every rank data_dir");
    if (m->from->disk_requests == MOST_DISK_REQUESTS)
        return fault_protocol(err, "too many requests for the disk at once");
    disk_request *e = malloc(sizeof *e);
    if (!e)
        return fault_no_memory(err);
    address_request(e, kind, j, &m->from->seat, g);
    e->owner = j;
    e->asker = m->from;
    e->asked = *m->frame;
    *out = e;
    return GKV_OK;
}

static void request_send(disk_request *e)
{
    job *j = e->owner;
    e->asker->disk_requests++;
    j->users++;
    list_append(&j->checkpoints.requests, &e->in_job);
    j->shard->disk.send(j->shard->disk.arg, e);
}

static gkv_status send_simple(message *m, disk_task kind, generation g, fault *err)
{
    disk_request *e;
    TRY(request_new(m, kind, g, &e, err));
    request_send(e);
    return GKV_OK;
}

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
    j->checkpoints.restored = (generation){0};
}

static snapshot *job_snapshot(const job *j)
{
    snapshot *c = snapshot_take(&j->slot);
    if (c)
        c->last_run = j->roster.last_run_id;
    return c;
}

static gkv_status check_at_rest(const job *j, fault *err)
{
    LIST_EACH (open_round, r, &j->rounds, link)
        if (r->sealed)
            return fault_set(err, GKV_E_BUSY, "'%s' is in the middle of a round", r->part->name);
    return GKV_OK;
}

/* The answer comes at once. Whether it was written is for AWAIT to tell, to every rank. */
gkv_status handle_cut(message *m, fault *err)
{
    job *j = m->job;
    generation g;
    disk_request *e;
    TRY(read_generation(m, &g, err));
    TRY(check_at_rest(j, err));
    TRY(request_new(m, DISK_WRITE, g, &e, err));
    e->snapshot = job_snapshot(j);
    if (!e->snapshot) {
        free(e);
        return fault_no_memory(err);
    }

    job_drop_state_keys(j);
    request_send(e);
    peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}

void job_release_written(job *j)
{
    LIST_EACH (disk_request, e, &j->checkpoints.requests, in_job)
        if (e->kind == DISK_WRITE)
            snapshot_release_written(e->snapshot);
}

gkv_status handle_await(message *m, fault *err)
{
    generation g;
    TRY(read_generation(m, &g, err));
    return send_simple(m, DISK_WAIT, g, err);
}

gkv_status handle_catalog(message *m, fault *err)
{
    return send_simple(m, DISK_CATALOG, (generation){0}, err);
}

gkv_status handle_verify(message *m, fault *err)
{
    generation g;
    TRY(read_generation(m, &g, err));
    return send_simple(m, DISK_VERIFY, g, err);
}

gkv_status handle_prune(message *m, fault *err)
{
    generation g;
    disk_request *e;
    TRY(read_generation(m, &g, err));
    TRY(request_new(m, DISK_PRUNE, g, &e, err));
    m->job->checkpoints.marked &= g.run != UINT64_MAX;
    put_bytes(&e->data, m->body.data, m->body.len);
    if (e->data.failed) {
        free(e);
        return fault_no_memory(err);
    }
    request_send(e);
    return GKV_OK;
}

gkv_status job_erase_checkpoints(message *m, fault *err)
{
    m->job->checkpoints.marked = false;
    return send_simple(m, DISK_PRUNE, (generation){UINT64_MAX, UINT32_MAX}, err);
}

gkv_status job_mark_held(message *m, fault *err)
{
    job *j = m->job;
    j->checkpoints.forgotten = false;
    if (!j->shard->disk.send || j->checkpoints.marked || m->from->seat.lane != 0) {
        peer_reply(m->from, m->frame, NULL);
        return GKV_OK;
    }
    TRY(send_simple(m, DISK_MARK, (generation){0}, err));
    j->checkpoints.marked = true;
    return GKV_OK;
}

void job_unstage(job *j)
{
    snapshot_free(j->checkpoints.staged);
    j->checkpoints.staged = NULL;
    j->checkpoints.staged_as = (generation){0};
}

/* A restore has two steps, so that a damaged file on one server costs none of the others its data.
 */
gkv_status handle_load(message *m, fault *err)
{
    job *j = m->job;
    generation g = get_generation(&m->body);
    TRY(check_read(&m->body, "name of a checkpoint", err));
    job_unstage(j);
    if (g.sequence == 0) { /* the empty job that comes before all checkpoints */
        j->checkpoints.staged = snapshot_new();
        if (!j->checkpoints.staged)
            return fault_no_memory(err);
        peer_reply(m->from, m->frame, NULL);
        return GKV_OK;
    }
    history h = j->slot.history;
    h.failed = !j->is_view; /* some shards may install it and others not */
    job_rewrite_history(j, h);
    if (!same_generation(g, j->checkpoints.restored))
        return send_simple(m, DISK_READ, g, err);
    j->checkpoints.staged_as = g; /* nothing has changed since it was last installed */
    peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}

static gkv_status install_part(job *j, stored *data, fault *err)
{
    char name[GKV_MAX_KEY_BYTES + 1];
    text_copy(name, sizeof name, data->name);
    part *p = part_new(j, data->id, name, stored_is_key(data));
    if (!p)
        return fault_no_memory(err);
    if (part_define(p, (change){CHANGE_INSTALL, .installed = data}, err) == GKV_OK)
        return GKV_OK;
    part_remove(p, NULL);
    return fault_prefix(err, "key '%s'", name);
}

/* Replaces the job's parts with the snapshot's. */
static gkv_status job_install(job *j, snapshot *c, bool keep_unused, uint64_t *rounds_lost,
                              fault *err)
{
    fault why;
    fault_format(&why, GKV_E_NOT_FOUND, "the job has been restored from a checkpoint");
    *rounds_lost = 0;
    /* The other ranks are waiting in a collective, which must stay. */
    LIST_EACH (part, p, &j->collectives, link)
        if (!p->round || map_get(&c->by_id, p->id))
            part_remove(p, &why);
    LIST_EACH (part, p, &j->keys, link) {
        const stored *then = map_get(&c->by_id, p->id);
        uint64_t now = p->data ? p->data->version : 0;
        if (!then && keep_unused && now == 0 && !is_state_key(p->name))
            continue;
        uint64_t version = then && p->data && then->birth == p->data->birth ? then->version : 0;
        *rounds_lost = max_u64(*rounds_lost, now - min_u64(now, version));
        part_remove(p, &why);
    }
    LIST_EACH (stored, data, &c->parts, link)
        TRY(install_part(j, data, err));
    return GKV_OK;
}

gkv_status handle_install(message *m, fault *err)
{
    job *j = m->job;
    generation g = get_generation(&m->body);
    uint64_t birth = get_u64(&m->body), rounds_lost = 0;
    bool keep_unused = get_u8(&m->body);
    if (m->body.failed || birth == 0 || !same_generation(g, j->checkpoints.staged_as))
        return fault_protocol(err, "an installation of a checkpoint that has not been loaded");
    gkv_status status = GKV_OK;
    if (j->checkpoints.staged)
        status = job_install(j, j->checkpoints.staged, keep_unused, &rounds_lost, err);

    job_unstage(j);
    history h = j->slot.history;
    h.birth = birth + (status != GKV_OK); /* a failure leaves it unlike the others */
    h.touched = g.sequence > 0;
    job_rewrite_history(j, h);
    j->checkpoints.exist |= g.sequence > 0;
    j->slot.seat = m->from->seat;
    j->checkpoints.restored = status == GKV_OK ? g : (generation){0};
    TRY(status);
    writer body = {0};
    put_u64(&body, rounds_lost);
    peer_reply(m->from, m->frame, &body);
    return GKV_OK;
}

static void conclude_request(job *j, disk_request *e)
{
    switch (e->kind) {
    case DISK_WRITE:
        j->checkpoints.written = e->generation;
        j->checkpoints.write_failure = e->error;
        j->checkpoints.exist |= e->error.status == GKV_OK;
        if (e->error.status != GKV_OK)
            log_error(j->shard->config.log, "job '%s': %s", j->name, e->error.message);
        break;
    case DISK_MARK: /* a job can do without */
        j->checkpoints.marked &= e->error.status == GKV_OK;
        if (e->error.status != GKV_OK)
            log_warn(j->shard->config.log, "job '%s': %s", j->name, e->error.message);
        e->error.status = GKV_OK;
        break;
    case DISK_WAIT:
        e->error = j->checkpoints.write_failure;
        if (!same_generation(e->generation, j->checkpoints.written))
            fault_format(&e->error, GKV_E_LOST, "the checkpoint was not taken on every server");
        break;
    case DISK_READ:
        if (e->asker && !e->asker->dismissed && e->error.status == GKV_OK) {
            job_unstage(j);
            j->checkpoints.staged = e->snapshot;
            j->checkpoints.staged_as = e->generation;
            e->snapshot = NULL;
        }
        break;
    default:
        break;
    }
}

void shard_disk_done(disk_request *e, uint64_t now_us)
{
    job *j = e->owner;
    j->shard->now_us = now_us;
    conclude_request(j, e);
    if (e->asker)
        e->asker->disk_requests--;
    if (e->asker && !e->asker->dismissed && e->kind != DISK_WRITE) {
        if (e->error.status != GKV_OK)
            peer_refuse(e->asker, &e->asked, &e->error);
        else
            peer_reply(e->asker, &e->asked, e->kind == DISK_CATALOG ? &e->data : NULL);
    }
    list_remove(&e->in_job);
    writer_fini(&e->data);
    snapshot_free(e->snapshot);
    free(e);
    job_unuse(j);
}

gkv_status shard_save(shard *s, gkv_status (*write)(void *arg, disk_request *e), void *arg,
                      fault *err)
{
    gkv_status status = GKV_OK;
    LIST_EACH (job, j, &s->jobs, link) {
        if (!job_exists(j) || j->temporary || j->is_view ||
            (j->checkpoints.forgotten && !j->slot.history.touched && list_empty(&j->keys)))
            continue;
        disk_request e;
        address_request(&e, DISK_WRITE, j, &j->slot.seat, (generation){0});
        e.snapshot = job_snapshot(j);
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
    j->checkpoints.marked = found->has_mark;
    j->checkpoints.forgotten = found->has_mark || found->has_save;
    j->slot.seat = at;
    return GKV_OK;
}

gkv_status shard_revive(shard *s, const char *job_name, snapshot *saved, fault *err)
{
    job *j;
    TRY(job_obtain(s, job_name, false, &j, err));
    uint64_t rounds_lost;
    TRY(job_install(j, saved, false, &rounds_lost, err));
    j->checkpoints.forgotten = false;
    j->slot.seat = saved->seat;
    j->roster.last_run_id = saved->last_run;
    job_rewrite_history(j, saved->history);
    if (saved->history.failed)
        fault_format(&j->roster.failure, GKV_E_LOST,
                     "its last run had not ended well when the daemon stopped");
    return GKV_OK;
}
