/* The steward reads all maps, writes those that this daemon has to change, and acts on them. */
#include "server/cluster/node.h"

#include "base/clock.h"
#include "base/text.h"
#include "base/thread.h"

#include <inttypes.h>
#include <stdlib.h>

#define IDLE_PERIOD_US 400000
#define HURRIED_PERIOD_US 10000
#define CUT_OFF_PERIOD_US 100000
#define LEAST_PAUSE_US 2000 /* since clients that look for a slot stir it */

/* ---- The registry ---- */

/* An older map names copies that are gone, and would have the present ones discarded. */
static gkv_status adopt_map(const cluster_node *n, known_job *j, reader value, fault *err)
{
    slot_map m = {0};
    TRY(get_slot_map(&value, &m, err));
    uint64_t seen = j->map.birth == m.birth ? j->map.epoch : noted_epoch(n, j->name, m.birth);
    if (m.epoch < seen)
        return fault_set(err, GKV_E_DATA,
                         "etcd has gone back to its map of epoch %" PRIu64 ", and %s has had that "
                         "of epoch %" PRIu64 ": put etcd's newest data back, or dump the job from "
                         "servers that still run",
                         m.epoch, n->config.name, seen);
    j->map = m;
    j->is_sound = j->needs_sweep = true;
    return GKV_OK;
}

static void take_map(void *arg, const char *name, reader value, uint64_t revision)
{
    cluster_node *n = arg;
    pthread_mutex_lock(&n->lock);
    known_job *j = node_find_job(n, name);
    if (!j && (j = calloc(1, sizeof *j))) {
        text_copy(j->name, sizeof j->name, name);
        list_append(&n->jobs, &j->link);
    }
    if (j && j->revision != revision) {
        j->revision = revision;
        if ((j->flaw.status = adopt_map(n, j, value, &j->flaw)) != GKV_OK)
            log_error(n->log, "job '%s': %s", name, j->flaw.message);
    }
    if (j)
        j->read_number = n->reads + 1;
    pthread_mutex_unlock(&n->lock);
}

static bool has_copy_of(const cluster_node *n, const known_job *j)
{
    LIST_EACH (tenant, t, &n->tenants, link)
        if (strcmp(t->job, j->name) == 0)
            return true;
    return false;
}

static void note_listed(cluster_node *n)
{
    n->reads++;
    LIST_EACH (known_job, j, &n->jobs, link) {
        bool is_there = j->read_number == n->reads;
        if (!is_there && j->is_listed && has_copy_of(n, j))
            log_error(n->log, "etcd has lost the map of job '%s', whose slots cannot move",
                      j->name);
        j->is_listed = is_there && j->flaw.status == GKV_OK;
        if (!is_there && !has_copy_of(n, j)) {
            list_remove(&j->link);
            free(j);
        }
    }
}

static void note_outcome(cluster_node *n, gkv_status status, const fault *why)
{
    bool has_failed = status != GKV_OK && status != GKV_E_BUSY;
    if (has_failed && n->cut_off.status == GKV_OK)
        log_warn(n->log, "no slot can fail over or move: %s", why->message);
    if (!has_failed && n->cut_off.status != GKV_OK)
        log_info(n->log, "etcd answers again");
    n->cut_off = has_failed ? *why : (fault){GKV_OK};
}

/* The copies' reports are taken after it, so that the map names no copy that they lack. */
gkv_status steward_read(cluster_node *n, fault *err)
{
    const registry *r = &n->config.registry;
    pthread_mutex_lock(&n->lock);
    LIST_EACH (tenant, t, &n->tenants, link)
        t->is_newer_than_read = false;
    pthread_mutex_unlock(&n->lock);
    gkv_status status = r->read(r->self, take_map, n, err);

    pthread_mutex_lock(&n->lock);
    note_outcome(n, status, err);
    if (status == GKV_OK)
        note_listed(n);
    LIST_EACH (tenant, t, &n->tenants, link) {
        t->report = copy_get_report(t->copy);
        if (t->report.standing.role == ROLE_BROKEN && !t->is_discarded)
            node_discard(t);
    }
    n->now_us = clock_now_us();
    pthread_mutex_unlock(&n->lock);
    return status;
}

gkv_status steward_write(cluster_node *n, const char *job, uint64_t revision, slot_map *m,
                         fault *err)
{
    const registry *r = &n->config.registry;
    writer value = {0};
    m->epoch++;
    slot_map_tidy(m);
    put_slot_map(&value, m, true);
    gkv_status status = value.failed
                            ? fault_no_memory(err)
                            : r->swap(r->self, job, revision, (reader){value.data, value.len}, err);
    writer_fini(&value);
    pthread_mutex_lock(&n->lock);
    note_outcome(n, status, err);
    n->is_stirred |= status == GKV_OK || status == GKV_E_BUSY;
    pthread_mutex_unlock(&n->lock);
    return status;
}

/* ---- One pass ---- */

/* False if the map has changed meanwhile, or cannot be written. */
static bool mind_job(cluster_node *n, known_job *j)
{
    slot_map edited = j->map;
    fault why;
    pthread_mutex_lock(&n->lock);
    bool writes = slots_edit(n, j, &edited);
    pthread_mutex_unlock(&n->lock);
    if (writes && steward_write(n, j->name, j->revision, &edited, &why) != GKV_OK)
        return false;
    pthread_mutex_lock(&n->lock);
    j->map = edited;
    slots_act(n, j, writes);
    pthread_mutex_unlock(&n->lock);
    if (j->needs_sweep)
        sweep_directories(n, j);
    j->needs_sweep = false;
    return true;
}

/* A primary that ends of itself could not start. */
static tenant *find_ended(cluster_node *n)
{
    tenant *found = NULL;
    pthread_mutex_lock(&n->lock);
    LIST_EACH (tenant, t, &n->tenants, link)
        found = t->report.has_ended ? t : found;
    known_job *j = found ? node_find_job(n, found->job) : NULL;
    if (j)
        j->needs_sweep = true;
    if (j && found->report.standing.trouble.status != GKV_OK)
        slots_note_failed_start(n, j, found->slot, &found->report.standing.trouble);
    pthread_mutex_unlock(&n->lock);
    return found;
}

static void answer_callers(cluster_node *n, list *callers)
{
    for (waiting_caller *w; (w = LIST_POP(callers, waiting_caller, link)); free(w))
        answer_caller(n, &w->caller);
}

/* Callers are answered from a read that began after they came. */
static void make_pass(cluster_node *n)
{
    list callers;
    fault why;
    list_init(&callers);
    pthread_mutex_lock(&n->lock);
    for (list *next; (next = list_pop(&n->callers));)
        list_append(&callers, next);
    bool is_leaving = n->is_leaving;
    pthread_mutex_unlock(&n->lock);

    take_finished_calls(n);
    if (is_leaving && !n->knows_of_leaving)
        peers_forgive(n);
    n->knows_of_leaving = is_leaving;
    n->hurries = false;
    bool has_read = steward_read(n, &why) == GKV_OK, is_done = true;
    for (tenant *t; (t = find_ended(n));)
        if (node_free_copy(n, t, &why) != GKV_OK)
            log_error(n->log, "%s", why.message);
    LIST_EACH (known_job, j, &n->jobs, link)
        if (has_read && j->is_listed)
            is_done &= mind_job(n, j);
    answer_callers(n, &callers);

    pthread_mutex_lock(&n->lock);
    n->has_left = is_leaving && (!has_read || (is_done && !slots_are_leaving(n)));
    pthread_mutex_unlock(&n->lock);
}

/* False when it is to stop. */
static bool await_next_pass(cluster_node *n)
{
    uint64_t now_us = clock_now_us();
    pthread_mutex_lock(&n->lock);
    uint64_t period_us = n->cut_off.status != GKV_OK ? CUT_OFF_PERIOD_US
                         : n->hurries                ? HURRIED_PERIOD_US
                                                     : IDLE_PERIOD_US;
    for (;;) {
        uint64_t due_us =
            n->has_left ? UINT64_MAX : now_us + (n->is_stirred ? LEAST_PAUSE_US : period_us);
        if (n->stops || clock_now_us() >= due_us)
            break;
        cond_wait_until(&n->stirred, &n->lock, min_u64(due_us, clock_now_us() + IDLE_PERIOD_US));
    }
    n->is_stirred = false;
    bool goes_on = !n->stops;
    pthread_mutex_unlock(&n->lock);
    return goes_on;
}

void *steward_main(void *node)
{
    do
        make_pass(node);
    while (await_next_pass(node));
    return NULL;
}
