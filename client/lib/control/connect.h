/* Connecting a worker to its shards, in their order. */
#pragma once

#include "client/lib/client.h"
#include "net/dial.h"

/* Links it to every lane of the server of each slot. */
gkv_status connect_servers(gkv *kv, fault *err);

/* The rest is for allreduce mode to build on. */

typedef struct attempt {
    gkv *kv;
    char label[sizeof(address_text) + 32];
    uint64_t began_us, warn_us;
    const fault *last_try; /* with no message until one has failed */
    address own;           /* this end of the connection, once it is made */
} attempt;

/* Dials one lane, and makes it the worker's next shard. Only the first lane is waited for. */
gkv_status link_to(attempt *a, const address *to, uint32_t lane, dial_config how, welcome *answer,
                   fault *err);

/* With the loop held. Makes room for one more link, unless the worker has failed. */
gkv_status prepare_link(gkv *kv, fault *err);
