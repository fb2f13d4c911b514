/* The server's way from a port to greeted streams. Used only by the thread that runs its loop. */
#pragma once

#include "base/log.h"
#include "net/address.h"
#include "net/stream.h"
#include "net/tls.h"
#include "wire/hello.h"

struct event_base;

/* A client that has passed TLS and said hello. It sends nothing more until it is welcomed. */
typedef struct arrival {
    stream stream;
    hello greeting; /* its version is the one that both will speak */
    grant rights;
    address peer;
} arrival;

typedef struct acceptor_config {
    address listen;        /* port 0 picks a free one */
    tls_context *security; /* NULL for plain text; the acceptor takes its own reference */
    bool insecure;         /* allows listening beyond loopback without authentication */
    const char *remedy;    /* ends that refusal: "give --keys (see gradkv keygen) or --insecure" */
    const logger *log;     /* told of refused clients */

    uint32_t max_pending;          /* handshakes under way; 0 means 1024 */
    uint64_t handshake_timeout_us; /* 0 means 10 s */

    /* Owns the stream from here on, and may copy the arrival to answer later or elsewhere. */
    void (*arrived)(void *arg, arrival *client);
    void *arg;
} acceptor_config;

typedef struct acceptor acceptor;

gkv_status acceptor_new(acceptor **out, struct event_base *base, const acceptor_config *config,
                        fault *err);

/* What acceptor_new() checks before it opens a socket. */
gkv_status acceptor_check(const acceptor_config *config, fault *err);

/* Checks, and opens only the listening socket, for a port that speaks something else. */
gkv_status acceptor_listen(const acceptor_config *config, int *fd, fault *err);

/* At any time but from within `arrived`. Drops the handshakes under way. */
void acceptor_free(acceptor *a);

/* For the child of a fork(): only calls close(). The acceptor must not be used or freed after. */
void acceptor_close_descriptors(acceptor *a);

/* The numeric address and the port that it got. */
address acceptor_address(const acceptor *a);

/* For connections from now on. */
void acceptor_set_security(acceptor *a, tls_context *security);

typedef struct acceptor_stats {
    uint64_t pending;
    uint64_t greeted;
    uint64_t denied;    /* for their credentials */
    uint64_t malformed; /* not gradkv, or of an unknown version */
    uint64_t timed_out;
} acceptor_stats;

acceptor_stats acceptor_get_stats(const acceptor *a);

/* The two answers to a hello, from any thread. Neither blocks. The stream is closed after a
 * refusal, and after a welcome that failed. A welcome with `ring_bytes` moves the stream to shared
 * memory, if the client has offered that and it can be done. */
gkv_status acceptor_welcome(arrival *client, welcome answer, fault *err);
void acceptor_refuse(stream *s, const fault *why);
