/* Each copy has a data directory of its own, in the daemon's: slots/HASH/BIRTH.SLOT.COPY, where the
 * hash is of the job's name. So a daemon never takes old files for those that the map names.
 * Beside them, the name of an empty one, .BIRTH.EPOCH, tells how new a map they go with. */
#include "server/cluster/node.h"

#include "base/hash.h"
#include "store/files.h"

#include <inttypes.h>
#include <stdlib.h>

static path job_directory(const cluster_node *n, const char *job)
{
    return path_join(n->config.data_dir, "slots/%016" PRIx64, hash_text(job, 0));
}

path copy_directory(const cluster_node *n, const tenant *t)
{
    return path_join(job_directory(n, t->job).text, "%016" PRIx64 ".%u.%016" PRIx64, t->birth,
                     t->slot, t->id);
}

/* One that cannot be looked at may have them. */
bool copy_has_files(const cluster_node *n, const tenant *t)
{
    bool exists = false;
    return n->config.data_dir &&
           (path_exists(copy_directory(n, t), &exists, &(fault){0}) != GKV_OK || exists);
}

static gkv_status refuse_remains(void *arg, const char *directory, const char *name, fault *err)
{
    if (*name == '.')
        return GKV_OK;
    return fault_set(
        err, GKV_E_DATA,
        "etcd has no map of job '%s', but a server has its slots in %s: put etcd's data "
        "back, or to start afresh remove that directory",
        (const char *)arg, directory);
}

gkv_status check_no_remains(const cluster_node *n, const char *job, fault *err)
{
    return n->config.data_dir
               ? each_entry(job_directory(n, job).text, refuse_remains, (void *)job, err)
               : GKV_OK;
}

/* 0 if the name is no note about that birth. */
static uint64_t epoch_in(const char *name, uint64_t birth)
{
    char *rest;
    if (*name != '.' || strtoull(name + 1, &rest, 16) != birth || *rest != '.')
        return 0;
    return strtoull(rest + 1, NULL, 10);
}

typedef struct epoch_search {
    uint64_t birth, newest;
} epoch_search;

static gkv_status search_entry(void *arg, const char *directory, const char *name, fault *err)
{
    (void)directory, (void)err;
    epoch_search *s = arg;
    s->newest = max_u64(s->newest, epoch_in(name, s->birth));
    return GKV_OK;
}

uint64_t noted_epoch(const cluster_node *n, const char *job, uint64_t birth)
{
    epoch_search s = {birth};
    if (n->config.data_dir)
        each_entry(job_directory(n, job).text, search_entry, &s, &(fault){0});
    return s.newest;
}

static gkv_status note_epoch(const cluster_node *n, const known_job *j, fault *err)
{
    const slot_map *m = &j->map;
    path own = job_directory(n, j->name);
    bool exists;
    TRY(path_exists(own, &exists, err));
    if (!exists || m->dropped || noted_epoch(n, j->name, m->birth) >= m->epoch)
        return GKV_OK;
    return make_directory(path_join(own.text, ".%016" PRIx64 ".%" PRIu64, m->birth, m->epoch), err);
}

typedef struct sweep {
    cluster_node *node;
    const known_job *job;
} sweep;

static bool is_named(const slot_map *m, uint64_t index, uint64_t id)
{
    return !m->dropped && index < m->slot_count &&
           (m->slots[index].primary.copy == id || m->slots[index].backup.copy == id);
}

/* Those of an earlier job of the name stay, since etcd may have lost that one's map. */
static gkv_status sweep_entry(void *arg, const char *directory, const char *name, fault *err)
{
    const sweep *s = arg;
    uint64_t epoch = epoch_in(name, s->job->map.birth);
    if (epoch && (epoch < s->job->map.epoch || s->job->map.dropped))
        return remove_tree(path_join(directory, "%s", name).text, err);
    char *rest;
    uint64_t birth = strtoull(name, &rest, 16);
    uint64_t index = *rest == '.' ? strtoull(rest + 1, &rest, 10) : 0;
    uint64_t id = *rest == '.' ? strtoull(rest + 1, &rest, 16) : 0;
    if (*rest || birth != s->job->map.birth || is_named(&s->job->map, index, id))
        return GKV_OK;
    pthread_mutex_lock(&s->node->lock);
    bool is_in_use = node_find_copy(s->node, s->job, id);
    pthread_mutex_unlock(&s->node->lock);
    return is_in_use ? GKV_OK : remove_tree(path_join(directory, "%s", name).text, err);
}

void sweep_directories(cluster_node *n, const known_job *j)
{
    fault why;
    if (!n->config.data_dir)
        return;
    gkv_status status = note_epoch(n, j, &why); /* a full disk needs the sweep all the more */
    if (each_entry(job_directory(n, j->name).text, sweep_entry, &(sweep){n, j}, &why) != GKV_OK ||
        status != GKV_OK)
        log_warn(n->log, "job '%s': %s", j->name, why.message);
}
