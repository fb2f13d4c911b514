#include "server/cluster/node.h"

#include "base/thread.h"

#include <stdlib.h>

static void node_stir(void *node)
{
    cluster_node *n = node;
    pthread_mutex_lock(&n->lock);
    n->is_stirred = true;
    pthread_cond_signal(&n->stirred);
    pthread_mutex_unlock(&n->lock);
}

known_job *node_find_job(const cluster_node *n, const char *name)
{
    LIST_EACH (known_job, j, &n->jobs, link)
        if (strcmp(j->name, name) == 0)
            return j;
    return NULL;
}

tenant *node_find_copy(const cluster_node *n, const known_job *j, uint64_t id)
{
    LIST_EACH (tenant, t, &n->tenants, link)
        if (t->id == id && t->birth == j->map.birth)
            return t;
    return NULL;
}

static gkv_status start_copy(cluster_node *n, tenant *t, bool is_primary, fault *err)
{
    const cluster_config *config = &n->config;
    path directory = config->data_dir ? copy_directory(n, t) : (path){""};
    copy_config own = {
        .birth = t->birth,
        .id = t->id,
        .slot = t->slot,
        .is_primary = is_primary,
        .directory = config->data_dir ? directory.text : NULL,
        .budget = t->budget,
        .peer_timeout_us = config->peer_timeout_us,
        .log = n->log,
        .notifier = config->notifier,
        .changed = node_stir,
        .arg = n,
    };
    memcpy(own.job, t->job, sizeof own.job);
    return copy_start(&t->copy, &own, err);
}

gkv_status node_start_copy(cluster_node *n, const tenant *like, bool is_primary, tenant **out,
                           fault *err)
{
    const shard_config *shards = n->config.shards;
    if (n->tenant_count == MOST_COPIES)
        return fault_set(err, GKV_E_MEMORY, "%s has its limit of %d copies of slots",
                         n->config.name, MOST_COPIES);
    tenant *t = malloc(sizeof *t);
    budget *quota = t ? shards->budget_open(shards->budget_arg, like->job) : NULL;
    if (!quota) {
        free(t);
        return fault_no_memory(err);
    }
    *t = *like;
    t->budget = quota;
    t->serves = is_primary;
    t->is_newer_than_read = true;
    t->report.standing.role = is_primary ? ROLE_PRIMARY : ROLE_FOLLOWING;
    if (start_copy(n, t, is_primary, err) != GKV_OK) {
        shards->budget_close(shards->budget_arg, quota);
        free(t);
        return err->status;
    }
    list_append(&n->tenants, &t->link);
    n->tenant_count++;
    *out = t;
    return GKV_OK;
}

void node_discard(tenant *t)
{
    t->is_discarded = true;
    t->serves = false;
    copy_command(t->copy, ORDER_DISCARD, 0);
}

gkv_status node_free_copy(cluster_node *n, tenant *t, fault *err)
{
    pthread_mutex_lock(&n->lock);
    list_remove(&t->link);
    n->tenant_count--;
    while (n->is_visited)
        pthread_cond_wait(&n->visited, &n->lock);
    pthread_mutex_unlock(&n->lock);
    gkv_status status = copy_free(t->copy, err);
    if (status != GKV_E_TIMEOUT)
        n->config.shards->budget_close(n->config.shards->budget_arg, t->budget);
    if (status != GKV_OK)
        fault_prefix(err, "slot %u of job '%s'", t->slot, t->job);
    free(t);
    return status;
}

gkv_status cluster_join(cluster_node **out, const cluster_config *config, fault *err)
{
    cluster_node *n = malloc(sizeof *n);
    if (!n)
        return fault_no_memory(err);
    *n = (cluster_node){*config, config->shards->log};
    pthread_mutex_init(&n->lock, NULL);
    cond_init_monotonic(&n->stirred);
    cond_init_monotonic(&n->visited);
    list *lists[] = {&n->jobs, &n->tenants, &n->callers, &n->finished_calls, &n->peers};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    if (thread_start(&n->steward, "steward", steward_main, n, err) != GKV_OK) {
        free(n);
        return err->status;
    }
    *out = n;
    return GKV_OK;
}

bool cluster_has_map(void *node, const char *job)
{
    cluster_node *n = node;
    pthread_mutex_lock(&n->lock);
    const known_job *j = node_find_job(n, job);
    bool has_map = j && !j->map.dropped;
    pthread_mutex_unlock(&n->lock);
    return has_map;
}

void cluster_set_peer_security(cluster_node *n, tls_context *security)
{
    pthread_mutex_lock(&n->lock);
    n->config.peer_security = security;
    pthread_mutex_unlock(&n->lock);
}

static void raise_flag(cluster_node *n, bool *flag)
{
    pthread_mutex_lock(&n->lock);
    *flag = true;
    pthread_mutex_unlock(&n->lock);
    node_stir(n);
}

void cluster_leave(cluster_node *n)
{
    raise_flag(n, &n->is_leaving);
}

bool cluster_has_left(cluster_node *n)
{
    pthread_mutex_lock(&n->lock);
    bool has_left = n->has_left;
    pthread_mutex_unlock(&n->lock);
    return has_left;
}

gkv_status cluster_free(cluster_node *n, fault *err)
{
    if (!n)
        return GKV_OK;
    raise_flag(n, &n->stops);
    pthread_join(n->steward, NULL);
    peers_free(n);
    LIST_EACH (tenant, t, &n->tenants, link)
        copy_command(t->copy, t->is_discarded ? ORDER_DISCARD : ORDER_SAVE, 0);
    gkv_status status = GKV_OK;
    fault why;
    LIST_EACH (tenant, t, &n->tenants, link)
        if (node_free_copy(n, t, &why) != GKV_OK)
            status = (*err = why).status;
    LIST_EACH (waiting_caller, w, &n->callers, link) {
        stream_close(&w->caller.stream);
        free(w);
    }
    LIST_EACH (known_job, j, &n->jobs, link)
        free(j);
    pthread_cond_destroy(&n->stirred);
    pthread_cond_destroy(&n->visited);
    pthread_mutex_destroy(&n->lock);
    free(n);
    return status;
}

/* A copy that is visited may be waiting for the lock, so they are first only listed. */
bool cluster_visit(cluster_node *n, const cluster_visitor *v)
{
    writer primaries = {0};
    pthread_mutex_lock(&n->lock);
    LIST_EACH (known_job, j, &n->jobs, link)
        if (v->map && !j->map.dropped && slot_map_find(&j->map, n->config.name) != NO_SERVER)
            v->map(v->arg, j->name, &j->map);
    LIST_EACH (tenant, t, &n->tenants, link) {
        copy_report report = copy_get_report(t->copy);
        if (v->copy && report.standing.role != ROLE_BROKEN)
            v->copy(v->arg, t->job, t->slot, &report.standing);
        if (v->primary && t->serves)
            put_bytes(&primaries, &t->copy, sizeof(copy *));
    }
    bool is_reached = n->reads > 0 && n->cut_off.status == GKV_OK;
    n->is_visited = true;
    pthread_mutex_unlock(&n->lock);

    bool responds = true;
    for (size_t i = 0; responds && i < primaries.len / sizeof(copy *); i++)
        responds = copy_visit(((copy **)primaries.data)[i], v->primary, v->arg);
    if (!responds && v->silence)
        fault_format(v->silence, GKV_E_TIMEOUT,
                     "a slot is not responding, or is still being loaded");
    writer_fini(&primaries);
    pthread_mutex_lock(&n->lock);
    n->is_visited = false;
    pthread_cond_broadcast(&n->visited);
    pthread_mutex_unlock(&n->lock);
    return is_reached;
}
