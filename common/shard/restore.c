#include "shard/restore.h"

#include "base/text.h"
#include "shard/disk_requests.h"
#include "shard/round.h"
#include "shard/rows.h"
#include "shard/view.h"

gkv_status restore_reserve(job *j, uint64_t bytes, fault *err)
{
    return account_resize(&j->memory, MEMORY_STORED, &j->restoring.reserved_bytes, bytes, err);
}

void restore_call_off(job *j)
{
    restoring *r = &j->restoring;
    fault unused;
    restore_reserve(j, 0, &unused);
    snapshot_free(r->checked);
    *r = (restoring){.installed = r->installed};
    if (!list_empty(&j->backlogs))
        job_wake(j);
}

/* Whether a key outlasts the restore. */
static bool stays(const part *p, const snapshot *c, bool keep_unused)
{
    return keep_unused && !map_get(&c->by_id, p->id) && !is_state_key(p->name) &&
           (!p->data || p->data->version == 0);
}

/* ---- Checking ---- */

static uint64_t bytes_to_be_freed(const job *j, const snapshot *c, bool keep_unused)
{
    uint64_t bytes = 0;
    LIST_EACH (part, p, &j->keys, link)
        if (p->data && stored_use(p->data) == MEMORY_STORED && !stays(p, c, keep_unused))
            bytes += p->reserved_bytes + p->data->reserved_bytes +
                     (p->data->table ? p->data->table->reserved_bytes : 0);
    return bytes;
}

static void after_checking(disk_request *e)
{
    job *j = e->owner;
    if (j->is_view)
        view_keep(e);
    if (!e->asker || e->error.status != GKV_OK)
        return;
    restore_call_off(j);
    uint64_t needed = j->is_view ? 0 : snapshot_bytes_to_load(e->snapshot);
    uint64_t freed = bytes_to_be_freed(j, e->snapshot, e->asked.flags & FLAG_KEEP);
    if (restore_reserve(j, needed - min_u64(needed, freed), &e->error) != GKV_OK) {
        fault_prefix(&e->error, "checkpoint %s", generation_text(e->generation).text);
        return;
    }
    j->restoring.checked = e->snapshot;
    j->restoring.generation = e->generation;
    e->snapshot = NULL;
}

gkv_status handle_load(message *m, fault *err)
{
    job *j = m->job;
    generation g = get_generation(&m->body);
    TRY(check_read(&m->body, "name of a checkpoint", err));
    restore_call_off(j);
    if (g.sequence > 0 && (j->is_view || !generation_equal(g, j->restoring.installed))) {
        disk_request *e;
        TRY(disk_request_for(m, DISK_MEASURE, g, &e, err));
        TRY(j->is_view ? view_prepare_request(e, err) : GKV_OK);
        disk_request_send(e, after_checking);
        return GKV_OK;
    }
    /* Sequence 0 is the empty job that comes before all checkpoints. */
    if (g.sequence == 0 && !(j->restoring.checked = snapshot_new()))
        return fault_no_memory(err);
    j->restoring.generation = g.sequence ? g : (generation){0};
    peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}

/* ---- Installing ---- */

/* Returns the most rounds that a key loses. A restore leaves a table its present max_rows. */
static uint64_t remove_parts(job *j, const snapshot *c, bool keep_unused)
{
    fault why;
    fault_format(&why, GKV_E_NOT_FOUND, "the job has been restored from a checkpoint");
    uint64_t rounds_lost = 0;
    /* The other ranks are waiting in a collective, which must stay. */
    LIST_EACH (part, p, &j->collectives, link)
        if (!p->round || map_get(&c->by_id, p->id))
            part_remove(p, &why);
    LIST_EACH (part, p, &j->keys, link) {
        if (stays(p, c, keep_unused))
            continue;
        stored *then = map_get(&c->by_id, p->id);
        bool same = then && p->data && then->birth == p->data->birth;
        uint64_t now = p->data ? p->data->version : 0;
        rounds_lost = max_u64(rounds_lost, now - min_u64(now, same ? then->version : 0));
        if (same && keep_unused)
            then->spec.max_rows = p->data->spec.max_rows;
        part_remove(p, &why);
    }
    return rounds_lost;
}

static gkv_status install_part(job *j, stored *data, fault *err)
{
    char name[GKV_MAX_KEY_BYTES + 1];
    text_copy(name, sizeof name, data->name);
    if (map_get(&j->parts, data->id))
        return fault_set(err, GKV_E_BUSY, "'%s' was used while it was being restored", name);
    part *p = part_new(j, data->id, name, stored_is_key(data));
    if (!p)
        return fault_no_memory(err);
    if (part_define(p, (change){CHANGE_INSTALL, .installed = data}, err) != GKV_OK) {
        part_remove(p, NULL);
        return fault_prefix(err, "key '%s'", name);
    }
    const snapshot *checked = j->restoring.checked;
    const stored *planned = checked && !j->is_view ? map_get(&checked->by_id, p->id) : NULL;
    bool rebound = planned && data->table && planned->spec.max_rows != data->spec.max_rows;
    return rebound ? rows_bound(p, planned->spec.max_rows, err) : GKV_OK;
}

gkv_status job_install(job *j, snapshot *c, fault *err)
{
    gkv_status status = GKV_OK;
    j->memory.forced = true;
    LIST_EACH (stored, data, &c->parts, link)
        if (status == GKV_OK)
            status = install_part(j, data, err);
    j->memory.forced = false;
    fault unused;
    restore_reserve(j, 0, &unused);
    for (const budget *b = j->memory.budget; b && !j->is_view; b = b->parent)
        if (b->used_bytes > b->limit_bytes && !list_empty(&j->keys) &&
            j->slot.seat.lane + 1 == j->slot.seat.lanes)
            log_warn(j->shard->config.log,
                     "job '%s' is loaded though that exceeds %s, and cannot grow", j->name,
                     b->label);
    return status;
}

static void conclude(job *j, writer *reply)
{
    restoring *r = &j->restoring;
    job_rewrite_history(j, r->afterwards);
    j->checkpoints.exist |= r->generation.sequence > 0;
    r->installed = r->generation;
    put_u64(reply, r->rounds_lost);
}

static void after_loading(disk_request *e)
{
    job *j = e->owner;
    if (j->restoring.loading != e) {
        fault_format(&e->error, GKV_E_LOST, "the restore was called off");
        return;
    }
    if (e->error.status == GKV_OK && job_install(j, e->snapshot, &e->error) == GKV_OK)
        conclude(j, &e->data);
    restore_call_off(j);
    if (e->error.status != GKV_OK && fault_prefix(&e->error, "restoring job '%s'", j->name))
        job_fail(j, &e->error);
}

/* The pages that the keys have left are used again. */
static void begin_loading(job *j, disk_request *e)
{
    restoring *r = &j->restoring;
    uint64_t bytes = snapshot_bytes_to_load(r->checked);
    fault unused;
    j->memory.forced = true;
    restore_reserve(j, bytes, &unused);
    j->memory.forced = false;
    LIST_EACH (stored, p, &r->checked->parts, link)
        e->useful_bytes += p->table ? 0 : stored_bytes_to_load(p);
    if ((e->pool = pool_new()))
        pool_donate(j->shard->tools.pool, e->pool);
    r->loading = e;
    disk_request_send(e, after_loading);
}

gkv_status handle_install(message *m, fault *err)
{
    job *j = m->job;
    restoring *r = &j->restoring;
    generation g = get_generation(&m->body);
    uint64_t birth = get_u64(&m->body);
    bool keep_unused = get_u8(&m->body);
    if (m->body.failed || birth == 0 || !generation_equal(g, r->generation))
        return fault_protocol(err, "an installation of a checkpoint that has not been loaded");
    disk_request *e = NULL;
    if (r->checked && !list_empty(&r->checked->parts) && !j->is_view)
        TRY(disk_request_for(m, DISK_READ, g, &e, err));

    r->afterwards = j->slot.history;
    r->afterwards.birth = birth;
    r->afterwards.touched = g.sequence > 0;
    r->afterwards.failed |= g.sequence > 0 && !j->is_view; /* other shards may fail to install it */
    j->slot.seat = m->from->seat;
    if (r->checked) {
        /* Until it is through, the slot holds nothing of the job, and is unlike the others. */
        job_rewrite_history(j, (history){.birth = birth + 1, .failed = true});
        r->installed = (generation){0};
        r->rounds_lost = remove_parts(j, r->checked, keep_unused);
    }
    if (e) {
        begin_loading(j, e);
        return GKV_OK;
    }
    writer body = {0};
    gkv_status status = r->checked ? job_install(j, r->checked, err) : GKV_OK;
    if (status == GKV_OK) {
        conclude(j, &body);
        peer_reply(m->from, m->frame, &body);
    }
    restore_call_off(j);
    return status;
}
