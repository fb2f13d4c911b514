/* A daemon's settings for a cluster, and what is made of them. */
#pragma once

#include "server/cluster/cluster.h"
#include "server/config.h"

/* Starts zeroed, and stays so without --etcd. */
typedef struct membership {
    registry etcd;
    tls_context *peer_security;
    char name[SERVER_NAME_BYTES];
} membership;

/* Checks the settings and reads their files. Call membership_fini() in any case. */
gkv_status membership_init(membership *m, const settings *s, fault *err);
void membership_fini(membership *m);

/* Reads again what it shows its peers. A failure changes nothing. */
gkv_status membership_reload(membership *m, const settings *s, cluster_node *node, fault *err);

/* All that comes from the settings. `bound` is where the daemon listens. */
cluster_config membership_config(membership *m, const settings *s, const address *bound);
