/* The greeting that opens a connection: the client's hello, then the server's welcome or refusal.
 * Frames follow. Its layout never changes, so that any two versions can tell each other theirs.
 *
 * Each is the magic, a u8 kind and a record (base/bytes.h), to which later versions may append:
 *
 *     1 hello    u32 version, u32 lane, u64 timeout_us, text name, text host, u32 pid
 *                and with an offer: text from, u64 socket_id, u64 token[2]
 *     2 welcome  u32 version, u32 lanes, u64 server_id, u64 incarnation
 *                and from version 2: u64 machine, u32 ring_bytes, text declined
 *     3 refusal  u32 status, text message */
#pragma once

#include "base/bytes.h"
#include "base/fault.h"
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

typedef struct hello {
    uint32_t version; /* the newest that the client speaks */
    uint32_t lane;
    uint64_t timeout_us; /* the silence after which each end gives the other up */
    identity who;
    memory_offer offer;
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
