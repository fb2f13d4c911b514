/* The inside of a cluster_node. The main thread receives callers, and the *steward* is the one
 * thread that uses the registry and gives copies their orders. */
#pragma once

#include "server/cluster/cluster.h"
#include "store/directory.h"

#include <pthread.h>

/* A job's map, as it was last read or written. */
typedef struct known_job {
    list link;
    char name[GKV_MAX_JOB_BYTES + 1];
    uint64_t revision;
    uint64_t read_number;
    fault flaw;     /* of what the registry has, which is then not in `map` */
    bool is_sound;  /* `map` is one. It stays if the registry's vanishes or goes back. */
    bool is_listed; /* the last read gave `map` */
    bool needs_sweep;
    uint64_t start_after_us; /* since a copy could not be started */
    fault start_failure;
    fault lack; /* of a slot's files */
    slot_map map;
} known_job;

/* A copy, and what the daemon knows of it. */
typedef struct tenant {
    list link;
    copy *copy;
    char job[GKV_MAX_JOB_BYTES + 1];
    uint64_t birth, id;
    uint32_t slot;
    budget *budget;
    bool serves; /* clients may come to it */
    bool is_newer_than_read;

    /* The steward's. */
    copy_report report; /* as of after its last read */
    bool is_discarded;
    bool is_recruiting;
    uint64_t backup_id; /* 0 once it has heard of that one's end */
    char backup_name[SERVER_NAME_BYTES];
    bool sends_away; /* it has ordered that link to end */
    uint64_t yielded_us;
} tenant;

typedef struct waiting_caller {
    list link;
    arrival caller;
} waiting_caller;

struct cluster_node {
    cluster_config config;
    const logger *log;
    pthread_t steward;

    pthread_mutex_t lock; /* guards what follows. Only the steward removes from the lists. */
    pthread_cond_t stirred, visited;
    bool is_visited; /* no copy may be freed meanwhile */
    bool is_stirred, is_leaving, has_left, stops;
    list jobs, tenants, callers, finished_calls;
    size_t tenant_count;
    uint64_t reads; /* that have succeeded */
    fault cut_off;  /* from the registry, unless it is GKV_OK */

    /* The steward's. */
    list peers;
    uint64_t now_us; /* of the last read */
    size_t calls_under_way;
    bool knows_of_leaving;
    bool hurries; /* a copy waits for the map to change */
};

/* ---- node.c. With the lock. ---- */

known_job *node_find_job(const cluster_node *n, const char *name);
tenant *node_find_copy(const cluster_node *n, const known_job *j, uint64_t id);

/* `like` gives its job, birth, id and slot. */
gkv_status node_start_copy(cluster_node *n, const tenant *like, bool is_primary, tenant **out,
                           fault *err);

void node_discard(tenant *t);
gkv_status node_free_copy(cluster_node *n, tenant *t, fault *err); /* without the lock */

/* ---- directories.c ---- */

path copy_directory(const cluster_node *n, const tenant *t);
bool copy_has_files(const cluster_node *n, const tenant *t);

/* Fails if it has files of a job that the registry does not know. Without the lock. */
gkv_status check_no_remains(const cluster_node *n, const char *job, fault *err);

/* The newest that a sweep has noted for a map of that birth, or 0. */
uint64_t noted_epoch(const cluster_node *n, const char *job, uint64_t birth);

/* Notes the map's epoch, and removes the directories of the copies that are neither in the map nor
 * in memory. Without the lock. */
void sweep_directories(cluster_node *n, const known_job *j);

/* ---- peers.c, for the steward ---- */

gkv_status check_peer(const cluster_node *n, const char *name,
                      fault *err); /* that it may be dialled */

/* Whether a backup is worth trying there. With `needs_proof`, it must have answered just now. */
bool peer_is_usable(cluster_node *n, const char *name, bool needs_proof);
void peer_has_failed(cluster_node *n, const char *name, const fault *why);

/* Why it is not usable, or NULL. For any thread, with the lock. */
const char *peer_trouble(const cluster_node *n, const char *name);

void peers_forgive(cluster_node *n); /* so that each is tried once more */
void recruit(cluster_node *n, tenant *primary, const char *name);
void take_finished_calls(cluster_node *n);
void peers_free(cluster_node *n); /* waits for the calls that are under way */

/* ---- slots.c, for the steward, with the lock ---- */

/* Changes the map as this daemon's copies require, and says whether it must be written. */
bool slots_edit(cluster_node *n, const known_job *j, slot_map *m);

/* Gives the copies the orders that follow from the job's map. `written` says that slots_edit() has
 * just made it. */
void slots_act(cluster_node *n, known_job *j, bool written);

/* Fails if this daemon would start the slot, but for its files. For any thread. */
gkv_status slots_check_files(const cluster_node *n, const known_job *j, uint32_t index, fault *err);

/* Whether a daemon that is leaving still has something to hand over. */
bool slots_are_leaving(const cluster_node *n);

void slots_note_failed_start(cluster_node *n, known_job *j, uint32_t index, const fault *why);

/* ---- errands.c ---- */

void answer_caller(cluster_node *n, arrival *caller); /* by the steward, after a read */

/* ---- inquiries.c, with the lock ---- */

/* In order, and as many as fit. */
void put_job_names(writer *w, size_t room_bytes, const cluster_node *n, const grant *rights,
                   const char *after);
void survey_job(writer *w, const cluster_node *n, const errand *e);

/* ---- steward.c ---- */

void *steward_main(void *node);
gkv_status steward_write(cluster_node *n, const char *job, uint64_t revision, slot_map *m,
                         fault *err);
gkv_status steward_read(cluster_node *n, fault *err);
