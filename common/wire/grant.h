/* Who is at the other end of a connection, and what they may do. */
#pragma once

#include "gradkv.h"

#define PEER_TEXT_BYTES 128

typedef enum grant_role { GRANT_READ, GRANT_WRITE, GRANT_ADMIN } grant_role;

typedef struct grant {
    grant_role role;
    char jobs[GKV_MAX_JOB_BYTES + 1]; /* a shell pattern */
    char name[PEER_TEXT_BYTES];       /* of the key or certificate; "" without security */
} grant;

#define GRANT_ALL ((grant){.role = GRANT_ADMIN, .jobs = "*"})

/* What a client says of itself in its hello. The texts are UTF-8. */
typedef struct identity {
    char name[PEER_TEXT_BYTES]; /* "node7, pid 4121", or its `name` option */
    char host[PEER_TEXT_BYTES];
    uint32_t pid;
} identity;
