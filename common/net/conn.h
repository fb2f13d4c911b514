/* Carries an endpoint's frames over a stream, and minds that the other end is alive.
 *
 * libevent only tells when the socket is ready. Payloads are read straight to where they belong and
 * written from where they are, and small frames share system calls. */
#pragma once

#include "net/loop.h"
#include "net/stream.h"
#include "wire/endpoint.h"

typedef struct conn conn;

/* Takes the stream over, even when it returns NULL for want of memory. Payloads that the endpoint
 * has no place for are read into `buffers`. */
conn *conn_new(loop *l, stream s, pool *buffers, uint64_t timeout_us);

/* From here on the endpoint is told when the connection ends, after which `c` must not be used. */
void conn_attach(conn *c, endpoint end);

/* An endpoint's `wake`, whose `arg` is the conn. */
void conn_wake(void *arg);

/* Ends the connection, from anywhere, and lets go of every slice at once. With `flags` of a FAIL
 * frame it tells the other end why, and with CONN_QUIET it does not. The socket lingers on the
 * loop, for a second at most, until the other end has read what was sent. */
void conn_close(conn *c, const fault *why, uint32_t flags);
void conns_close(loop *l, const fault *why, uint32_t flags);
#define CONN_QUIET UINT32_MAX

/* Closes the loop's connections, with no more lingering. */
void conns_free(loop *l, const fault *why);

/* For the child of a fork(): only calls close(). */
void conns_close_descriptors(loop *l);

/* Shows the other ends that this one lives, from within an event that takes long. It calls no
 * endpoint. */
void conns_keep_alive(loop *l);
