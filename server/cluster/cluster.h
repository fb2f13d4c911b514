/* A daemon's part in a cluster: the copies that it has of slots that can move.
 *
 * The registry has each job's map, and every change of one is a compare-and-swap. Daemons agree on
 * nothing else. docs/replicas.md says why that leaves one primary for each slot. These calls are
 * the main thread's. */
#pragma once

#include "net/acceptor.h"
#include "net/tls.h"
#include "server/cluster/copy.h"
#include "server/cluster/registry.h"

#define MOST_COPIES 4096

typedef struct cluster_node cluster_node;

typedef struct cluster_config {
    registry registry;
    const char *name;  /* the address by which the others reach this daemon */
    const char *peers; /* those that it may dial, with commas between; NULL for loopback */
    tls_context *peer_security;
    uint64_t peer_timeout_us;
    const char *data_dir; /* NULL for none */
    welcome answer;
    const shard_config *shards; /* for the log and the jobs' budgets */
    const notifier *notifier;

    /* Whether the lanes have a job of that name. May be NULL. */
    bool (*has_plain_job)(void *arg, const char *job);
    void *arg;
} cluster_config;

/* What `config` points to must outlive it. */
gkv_status cluster_join(cluster_node **out, const cluster_config *config, fault *err);

/* Takes a caller that has an errand. */
void cluster_receive(cluster_node *n, arrival *caller);

bool cluster_has_map(void *node, const char *job); /* for a shard_config; any thread */

/* For the calls to peers from now on. The old one may then be released. */
void cluster_set_peer_security(cluster_node *n, tls_context *security);

/* Begins to hand its replicated slots over. It has left when that is done, or cannot be. */
void cluster_leave(cluster_node *n);
bool cluster_has_left(cluster_node *n);

/* Saves the slots that it still has, and frees it. Accepts NULL. */
gkv_status cluster_free(cluster_node *n, fault *err);

typedef struct cluster_visitor {
    void (*map)(void *arg, const char *job, const slot_map *m); /* of a job that it has a part in */
    void (*copy)(void *arg, const char *job, uint32_t slot, const replica_standing *standing);
    void (*primary)(void *arg, const shard *s); /* on that copy's thread */
    void *arg;
    fault *silence; /* set if a primary does not respond, and the rest are left out; may be NULL */
} cluster_visitor;

/* Each function may be NULL. Returns whether the registry has answered the last call. */
bool cluster_visit(cluster_node *n, const cluster_visitor *v);
