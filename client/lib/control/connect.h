/* Connecting a worker to its shards, in their order. */
#pragma once

#include "client/lib/client.h"
#include "net/dial.h"

/* Links it to every lane of the server of each slot. `own` gets the address by which it
 * reaches the first. */
gkv_status connect_servers(gkv *kv, address *own, fault *err);

/* The rest is for the links among ranks to build on. */

typedef struct attempt {
    gkv *kv;
    char label[sizeof(address_text) + 32];
    link_role role;   /* of its first lane */
    uint32_t rank;    /* unless it is a server */
    const char *hint; /* ends what is said of a long wait; may be NULL */
    uint64_t began_us, warn_us;
    const fault *last_try;     /* with no message until one has failed */
    const errand *errand;      /* may be NULL */
    struct scouting *scouting; /* for the job's map on other servers, while this one is silent */
    address own;               /* this end of the connection, once it is made */
} attempt;

/* Dials one lane, and makes it the worker's next link, unless its answer hangs up. Only the first
 * lane is waited for. */
gkv_status link_to(attempt *a, const address *to, uint32_t lane, dial_config how, welcome *answer,
                   fault *err);

/* With the loop held: adds a link that `c`, which may be NULL, carries. False when out of memory.
 */
bool add_link(gkv *kv, const link_config *config, conn *c, const char *transport, const char *why,
              endpoint *out);
gkv_status prepare_link(gkv *kv, fault *err); /* ahead of that */

/* These two are called with the loop held, and fail if the worker has. The first takes the stream,
 * and notes `why` it is not in shared memory. The second leaves the caller to carry its frames. */
gkv_status link_by_stream(gkv *kv, stream s, link_config config, const char *why, fault *err);
gkv_status link_by_pointer(gkv *kv, link_config config, local_link *carrier, endpoint *out,
                           fault *err);
