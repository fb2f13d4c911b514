/* One connection's TLS, on a non-blocking socket that the caller owns. For stream, dial and
 * acceptor. Results are as in stream.h. */
#pragma once

#include "net/stream.h"
#include "net/tls.h"
#include "wire/grant.h"

/* The first byte that a TLS client sends. */
#define TLS_HANDSHAKE_RECORD 0x16

/* A certificate must name `host`, unless that is NULL. */
gkv_status tls_session_dial(tls_session **out, tls_context *c, int fd, const char *host,
                            fault *err);
gkv_status tls_session_accept(tls_session **out, tls_context *c, int fd, fault *err);
void tls_session_free(tls_session *t);

/* Returns 0 when it is done. After STREAM_AGAIN, wait until the socket is writable if
 * tls_session_flush() gives STREAM_AGAIN too, and otherwise until it is readable. */
int tls_session_handshake(tls_session *t, fault *err);

/* What the client of a finished handshake may do. GKV_E_DENIED, in words for it, if nothing. */
gkv_status tls_session_grant(const tls_session *t, grant *out, fault *err);

/* Until this is called, no byte is taken from the socket before it is needed. */
void tls_session_read_ahead(tls_session *t);

ssize_t tls_session_read(tls_session *t, const struct iovec *iov, int count, fault *err);
ssize_t tls_session_write(tls_session *t, const struct iovec *iov, int count, fault *err);
int tls_session_flush(tls_session *t, fault *err);
