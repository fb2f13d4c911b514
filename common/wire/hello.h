/* The greeting that opens a connection: the client's hello, then the server's welcome or refusal.
 * Frames follow. Its layout never changes, so that any two versions can tell each other theirs. */
#pragma once

#include "wire/grant.h"

#define WIRE_VERSION 1
#define MAX_LANES 256

typedef struct hello {
    uint32_t version; /* the newest that the client speaks */
    uint32_t lane;
    uint64_t timeout_us; /* the silence after which each end gives the other up */
    identity who;
} hello;

typedef struct welcome {
    uint32_t version; /* the one that both will speak */
    uint32_t lanes;
    uint64_t server_id;   /* the same by whatever address the server is reached */
    uint64_t incarnation; /* new each time that it starts */
} welcome;
