/* Linking the ranks of a group to each other.
 *
 * Their machine says only that they seem to share a host. They do if each can reach the others by
 * an abstract Unix socket, and a group in which one cannot is broken up. */
#pragma once

#include "client/lib/client.h"

typedef struct sibling {
    uint32_t rank;
    stream stream;
    fault why; /* it is not in shared memory */
    char name[PEER_TEXT_BYTES];
} sibling;

typedef struct siblings {
    uint32_t count;
    sibling all[MAX_GROUP_RANKS];
} siblings;

/* All ranks call it. If a group is broken up, its `machines` become 0 and `hosts` is made anew. */
gkv_status siblings_meet(gkv *kv, topology *hosts, uint64_t *machines, siblings *out, fault *err);

/* With the loop held. Gives their streams to the worker. */
gkv_status siblings_link(gkv *kv, siblings *s, fault *err);

/* Closes the streams that are left. If there is a reason, the other ends are told. */
void siblings_fini(siblings *s, const fault *why);
