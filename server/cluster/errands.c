/* What callers ask of a daemon in their hellos. The main thread answers what it can, and leaves to
 * the steward what needs the registry. */
#include "server/cluster/node.h"

#include "base/text.h"
#include "schema/spec.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <unistd.h>

#define MOST_TRIES 50 /* at a map that others are changing too */

/* Fewer than a registry can list, as several daemons may make one at once. */
#define MOST_MAPS 4000

/* With the lock. */
static welcome answer_about(const cluster_node *n, const char *job, bool hangs_up)
{
    welcome answer = n->config.answer;
    const known_job *j = node_find_job(n, job);
    answer.version = WIRE_VERSION;
    answer.lanes = 1;
    answer.ring_bytes = hangs_up ? 0 : answer.ring_bytes;
    answer.hangs_up = hangs_up;
    answer.is_cut_off = n->cut_off.status != GKV_OK || n->reads == 0;
    answer.peer_timeout_us = n->config.peer_timeout_us;
    text_copy(answer.name, sizeof answer.name, n->config.name);
    if (j && j->is_sound && !j->map.dropped) {
        writer w = WRITER_ON(answer.map);
        put_slot_map(&w, &j->map, false);
        answer.map_bytes = w.on_heap ? 0 : (uint32_t)w.len;
        writer_fini(&w);
    }
    return answer;
}

static bool is_inquiry(const errand *e)
{
    return e->kind == ERRAND_LIST || e->kind == ERRAND_SURVEY;
}

static welcome answer_inquiry(const cluster_node *n, const arrival *caller)
{
    const errand *e = &caller->greeting.errand;
    welcome answer = answer_about(n, "", true);
    writer w = WRITER_ON(answer.map);
    if (e->kind == ERRAND_LIST)
        put_job_names(&w, sizeof answer.map, n, &caller->rights, e->job);
    else
        survey_job(&w, n, e);
    answer.map_bytes = w.on_heap ? 0 : (uint32_t)w.len;
    writer_fini(&w);
    return answer;
}

/* Without the lock. */
static void conclude(cluster_node *n, arrival *caller, gkv_status status, const fault *why)
{
    if (status != GKV_OK) {
        acceptor_refuse(&caller->stream, why);
        return;
    }
    const errand *e = &caller->greeting.errand;
    pthread_mutex_lock(&n->lock);
    welcome answer = is_inquiry(e) ? answer_inquiry(n, caller) : answer_about(n, e->job, true);
    pthread_mutex_unlock(&n->lock);
    caller->greeting.offer = (memory_offer){0};
    if (acceptor_welcome(caller, answer, &(fault){0}) == GKV_OK)
        stream_close(&caller->stream);
}

/* ---- On the steward's thread ---- */

static gkv_status make_map(cluster_node *n, const errand *e, slot_map *m, fault *err)
{
    uint64_t birth;
    if (getentropy(&birth, sizeof birth) != 0)
        return fault_errno(err, "cannot get random numbers");
    birth |= 1;
    *m = (slot_map){birth, .replicas = e->replicas};
    for (const char *at = e->servers; *at;) {
        char name[SERVER_NAME_BYTES];
        size_t len = strcspn(at, ",");
        text_copy(name, min_u64(len + 1, sizeof name), at);
        TRY(check_peer(n, name, err));
        TRY(slot_map_add(m, name, err));
        at += len + (at[len] != '\0');
    }
    return slot_map_deal(m, e->slot, err);
}

static gkv_status change_map(cluster_node *n, const errand *e, slot_map *m, fault *err)
{
    if (e->kind == ERRAND_FORGET) {
        m->dropped = true;
    } else if (e->kind == ERRAND_ADD) {
        TRY(check_peer(n, e->servers, err));
        TRY(slot_map_add(m, e->servers, err));
    } else {
        TRY(slot_map_remove(m, e->servers, err));
        if (e->is_gone)
            slot_map_write_off(m, e->servers);
    }
    return GKV_OK;
}

/* A dropped job keeps its key, from which a server that was down learns to delete its files. */
static gkv_status check_room(const cluster_node *n, fault *err)
{
    size_t count = 0;
    LIST_EACH (known_job, j, &n->jobs, link)
        count++;
    if (count < MOST_MAPS)
        return GKV_OK;
    return fault_set(err, GKV_E_MEMORY,
                     "the cluster has its limit of %d maps: use the name of a dropped job, or "
                     "delete such jobs' keys under /gradkv/ in etcd",
                     MOST_MAPS);
}

/* Only the steward changes the list of jobs, so it reads that without the lock. */
static gkv_status try_errand(cluster_node *n, const errand *e, fault *err)
{
    const known_job *j = node_find_job(n, e->job);
    bool has_map = j && !j->map.dropped;
    bool only_asks = e->kind < ERRAND_CREATE || (e->kind == ERRAND_CREATE && has_map);
    if (j && j->flaw.status != GKV_OK && !(j->is_sound && only_asks))
        return (*err = j->flaw).status;
    if (!j)
        TRY(check_no_remains(n, e->job, err));
    if (only_asks)
        return GKV_OK;
    if (!j && e->kind == ERRAND_CREATE)
        TRY(check_room(n, err));
    if (e->kind != ERRAND_CREATE && (!has_map || (e->birth && e->birth != j->map.birth)))
        return fault_set(err, GKV_E_NOT_FOUND, "it has neither replicas nor spare slots");
    slot_map m = has_map ? j->map : (slot_map){0};
    TRY(has_map ? change_map(n, e, &m, err) : make_map(n, e, &m, err));
    TRY(steward_write(n, e->job, j ? j->revision : 0, &m, err));
    return steward_read(n, err);
}

/* What was last read will do to find a job. */
static gkv_status check_registry(const cluster_node *n, const errand *e, fault *err)
{
    if (n->cut_off.status == GKV_OK || (e->kind == ERRAND_LOCATE && n->reads > 0))
        return GKV_OK;
    return fault_set(err, GKV_E_LOST, "%s cannot reach etcd: %s", n->config.name,
                     n->cut_off.message);
}

void answer_caller(cluster_node *n, arrival *caller)
{
    const errand *e = &caller->greeting.errand;
    fault why;
    gkv_status status = GKV_E_BUSY;
    for (int tries = 0; status == GKV_E_BUSY && tries < MOST_TRIES; tries++) {
        if (tries > 0)
            steward_read(n, &why);
        status = check_registry(n, e, &why);
        status = status == GKV_OK ? try_errand(n, e, &why) : status;
    }
    if (status != GKV_OK)
        fault_prefix(&why, "job '%s'", e->job);
    conclude(n, caller, status, &why);
}

/* ---- On the main thread ---- */

static gkv_status check_rights(const arrival *caller, fault *err)
{
    static const grant_role needed[ERRAND_KIND_COUNT] = {
        [ERRAND_CREATE] = GRANT_WRITE, [ERRAND_ADD] = GRANT_ADMIN,    [ERRAND_REMOVE] = GRANT_ADMIN,
        [ERRAND_FORGET] = GRANT_ADMIN, [ERRAND_BACKUP] = GRANT_ADMIN,
    };
    const errand *e = &caller->greeting.errand;
    const grant *rights = &caller->rights;
    if (e->kind == ERRAND_LIST || (e->kind == ERRAND_INTRODUCE && !*e->job))
        return GKV_OK;
    TRY(check_name("job", e->job, GKV_MAX_JOB_BYTES, err));
    if (fnmatch(rights->jobs, e->job, 0) != 0)
        return fault_set(err, GKV_E_DENIED,
                         "credential '%s' is for jobs '%s', and not for job '%s'", rights->name,
                         rights->jobs, e->job);
    if (rights->role < needed[e->kind])
        return fault_set(err, GKV_E_DENIED, "credential '%s' %s", rights->name,
                         needed[e->kind] == GRANT_ADMIN ? "is not an admin's" : "may only read");
    /* A backup believes its primary, and shares the process with every job. */
    if (e->kind == ERRAND_BACKUP && strcmp(rights->jobs, "*") != 0)
        return fault_set(err, GKV_E_DENIED, "credential '%s' is not an admin's for all jobs, '*'",
                         rights->name);
    return GKV_OK;
}

/* Each of these has the lock. GKV_E_PENDING says that it has passed the caller on. */

static gkv_status pass_to_primary(cluster_node *n, arrival *caller, fault *err)
{
    const errand *e = &caller->greeting.errand;
    tenant *newest = NULL;
    LIST_EACH (tenant, t, &n->tenants, link)
        if (t->serves && t->birth == e->birth && t->slot == e->slot && strcmp(t->job, e->job) == 0)
            newest = t;
    /* One that waits for the registry may have been replaced. */
    if (!newest ||
        (n->cut_off.status != GKV_OK && newest->report.standing.backing == BACKING_LOST)) {
        const known_job *j = node_find_job(n, e->job);
        n->is_stirred = true;
        bool is_known =
            j && j->is_listed && j->map.birth == e->birth && e->slot < j->map.slot_count;
        return is_known && n->cut_off.status == GKV_OK ? slots_check_files(n, j, e->slot, err)
                                                       : GKV_OK;
    }
    welcome answer = answer_about(n, e->job, false);
    copy_serve(newest->copy, caller, &answer);
    return GKV_E_PENDING;
}

static gkv_status pass_to_new_backup(cluster_node *n, arrival *caller, fault *err)
{
    const errand *e = &caller->greeting.errand;
    if (e->is_durable != (n->config.data_dir != NULL))
        return fault_set(err, GKV_E_MISMATCH, "only one of %s and %s has a data directory",
                         caller->greeting.who.name, n->config.name);
    tenant like = {.birth = e->birth, .id = e->id, .slot = e->slot}, *backup;
    memcpy(like.job, e->job, sizeof like.job);
    TRY(node_start_copy(n, &like, false, &backup, err));
    welcome answer = answer_about(n, "", false);
    copy_follow(backup->copy, caller, &answer);
    return GKV_E_PENDING;
}

/* A registry that is silent keeps the steward waiting, and nobody need wait with it. */
static gkv_status pass_to_steward(cluster_node *n, arrival *caller, fault *err)
{
    const errand *e = &caller->greeting.errand;
    TRY(check_registry(n, e, err));
    if (n->cut_off.status != GKV_OK && node_find_job(n, e->job))
        return GKV_OK;
    waiting_caller *w = malloc(sizeof *w);
    if (!w)
        return fault_no_memory(err);
    w->caller = *caller;
    list_append(&n->callers, &w->link);
    n->is_stirred = true;
    return GKV_E_PENDING;
}

static gkv_status pass_on(cluster_node *n, arrival *caller, fault *err)
{
    const errand *e = &caller->greeting.errand;
    if (is_inquiry(e))
        return GKV_OK;
    if (e->kind == ERRAND_SLOT)
        return pass_to_primary(n, caller, err);
    if (n->has_left || (n->is_leaving && (e->kind == ERRAND_BACKUP || e->kind == ERRAND_INTRODUCE)))
        return fault_set(err, GKV_E_LOST, "%s is shutting down", n->config.name);
    if (e->kind == ERRAND_BACKUP)
        return pass_to_new_backup(n, caller, err);
    return *e->job ? pass_to_steward(n, caller, err) : GKV_OK;
}

/* Until the registry has been read, a job that the lanes have is the only one known to have no map.
 */
static bool meets_plain_job(cluster_node *n, const errand *e)
{
    const cluster_config *config = &n->config;
    pthread_mutex_lock(&n->lock);
    bool matters = e->kind == ERRAND_INTRODUCE || (e->kind == ERRAND_LOCATE && n->reads == 0);
    pthread_mutex_unlock(&n->lock);
    return matters && *e->job && config->has_plain_job &&
           config->has_plain_job(config->arg, e->job);
}

void cluster_receive(cluster_node *n, arrival *caller)
{
    const errand *e = &caller->greeting.errand;
    fault why;
    gkv_status status = check_rights(caller, &why);
    if (status == GKV_OK && !meets_plain_job(n, e)) {
        pthread_mutex_lock(&n->lock);
        status = pass_on(n, caller, &why);
        pthread_cond_signal(&n->stirred);
        pthread_mutex_unlock(&n->lock);
    } else if (status == GKV_OK && e->kind == ERRAND_INTRODUCE) {
        status = fault_set(
            &why, GKV_E_EXISTS,
            "job '%s' was made without replicas or spare slots: " REMAKE_ADVICE "them", e->job);
    }
    if (status != GKV_E_PENDING)
        conclude(n, caller, status, &why);
}
