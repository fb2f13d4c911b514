/* The greeting that opens a connection: the client's hello, then the server's welcome or refusal.
 * Frames follow. Its layout never changes, so that any two versions can tell each other theirs.
 *
 * Each is the magic, a u8 kind and a record (base/bytes.h), to which later versions may append:
 *
 *     1 hello    u32 version, u32 lane, u64 timeout_us, text name, text host, u32 pid
 *                and with an offer: text from, u64 socket_id, u64 token[2]
 *                and with an errand, after an offer that may be empty: see docs/dev/protocol.md
 *     2 welcome  u32 version, u32 lanes, u64 server_id, u64 incarnation
 *                and from version 2: u64 machine, u32 ring_bytes, text declined
 *                and in a cluster: text name, u8 hangs_up, u8 is_cut_off, u64 peer_timeout_us,
 *                a record with the map
 *     3 refusal  u32 status, text message */
#pragma once

#include "base/bytes.h"
#include "base/fault.h"
#include "schema/slot_map.h"
#include "wire/grant.h"

#define WIRE_VERSION 2
#define WIRE_OLDEST_CLIENT 1
#define WIRE_OLDEST_SERVER 2

#define MAX_LANES 256
#define MIN_TIMEOUT_S 0.05
#define MAX_TIMEOUT_S 86400

/* The line end makes servers of text protocols answer at once, and so give themselves away. */
#define GREETING_MAGIC "gradkv\r\n"
#define GREETING_MAX_BYTES 4096

/* A client's offer to go on in shared memory, which net/sharing.h explains. */
typedef struct memory_offer {
    char from[64]; /* its end of the TCP connection; "" for no offer */
    uint64_t socket_id, token[2];
} memory_offer;

/* What a hello asks of a daemon that is in a cluster. Any other ignores it, and gives the lane. */
typedef enum errand_kind {
    ERRAND_NONE,
    ERRAND_LOCATE,    /* the job's map; or if it has none, the lane */
    ERRAND_INTRODUCE, /* only the daemon's name, if it can take part in the job */
    ERRAND_CREATE,    /* these four change the map, and give it */
    ERRAND_ADD,
    ERRAND_REMOVE,
    ERRAND_FORGET,
    ERRAND_SLOT,   /* a session with the slot; or if the daemon does not serve it, the map */
    ERRAND_BACKUP, /* from a peer: the connection is to bring a copy of the slot */
    ERRAND_LIST,   /* in place of a map: the next names after `job`, of jobs that have one */
    ERRAND_SURVEY, /* in place of a map: see wire/survey.h */
    ERRAND_KIND_COUNT,
} errand_kind;

typedef struct errand {
    errand_kind kind;
    char job[GKV_MAX_JOB_BYTES + 1];
    uint64_t birth; /* of its map */
    uint32_t slot;  /* or to create, how many */
    uint8_t replicas;
    uint64_t id;       /* of the session or copy */
    uint64_t received; /* frames of the session */
    bool is_new;       /* the session has had no answer yet */
    bool is_gone;      /* the server to remove is, for good */
    bool is_durable;   /* the primary has a data directory */
    char servers[MOST_SERVER_NAMES_BYTES + MOST_MAP_SERVERS]; /* names, with commas between */
} errand;

typedef struct hello {
    uint32_t version; /* the newest that the client speaks */
    uint32_t lane;
    uint64_t timeout_us; /* the silence after which each end gives the other up */
    identity who;
    memory_offer offer;
    errand errand;
} hello;

typedef struct welcome {
    uint32_t version; /* the one that both will speak */
    uint32_t lanes;
    uint64_t server_id;   /* the same by whatever address the server is reached */
    uint64_t incarnation; /* new each time that it starts */
    uint64_t machine;     /* see schema/topology.h */

    /* The answer to an offer: the size of each ring, or 0 and why not. */
    uint32_t ring_bytes;
    char declined[128];

    /* From a daemon that is in a cluster. */
    char name[SERVER_NAME_BYTES];
    bool hangs_up;   /* this is all of its answer */
    bool is_cut_off; /* from the registry, so the map may be old */
    uint64_t peer_timeout_us;
    uint32_t map_bytes; /* 0 if the job has none */
    uint8_t map[MOST_SERVER_NAMES_BYTES + 6 * MOST_MAP_SERVERS + 4 * MOST_MAP_SLOTS + 32];
} welcome;

void hello_encode(writer *w, const hello *greeting);
void welcome_encode(writer *w, const welcome *answer);
void refusal_encode(writer *w, const fault *why);

/* How many more bytes to read, given the first `len`: 0 when the greeting is whole, and never more
 * than it has. Fails as soon as the bytes cannot be a greeting. */
gkv_status greeting_missing(const uint8_t *data, size_t len, size_t *missing, fault *err);

/* Both fail with GKV_E_PROTOCOL or GKV_E_UNSUPPORTED, and a refusal becomes the fault. A decoded
 * hello's version is lowered to the newest that we speak. */
gkv_status hello_decode(hello *out, const uint8_t *data, size_t len, fault *err);
gkv_status welcome_decode(welcome *out, const uint8_t *data, size_t len, fault *err);
