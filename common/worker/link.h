/* A worker's end of a connection to a shard: whose frame goes next, and when one has come. */
#pragma once

#include "wire/outbox.h"
#include "worker/state.h"

typedef struct worker_link {
    worker *worker;
    uint32_t shard;
    uint32_t version; /* of the protocol, as both ends have agreed */
    bool local;
    outbox out;   /* messages, which go first */
    heap sending; /* pieces with values to send, which become frames as the link takes them */
    size_t begun; /* of those, how many have */
    link_window window;
    char label[];
} worker_link;

extern const endpoint_ops link_ops;
