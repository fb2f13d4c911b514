/* What tls.c (credentials), tls_handshake.c (trust) and tls_session.c (records) share. */
#pragma once

#include "net/keyfile.h"
#include "net/tls_session.h"

#include <openssl/ssl.h>
#include <stdatomic.h>

struct tls_context {
    atomic_uint references;
    SSL_CTX *ssl;
    BIO_METHOD *transport;
    keyfile keys;
    bool has_certificate, has_ca;
};

/* Encrypted bytes between OpenSSL and the socket, so that one system call moves many records. */
typedef struct tls_buffer {
    size_t start, end;
    uint8_t data[8 * (SSL3_RT_MAX_PLAIN_LENGTH + 64)];
} tls_buffer;

struct tls_session {
    tls_context *context;
    SSL *ssl;
    int fd;

    const key_entry *key; /* the one offered; proven only once the handshake is done */
    char offered_name[PEER_TEXT_BYTES]; /* a server's: what the client calls its key */
    uint8_t opening[5]; /* the first bytes received, to tell what else the peer is */
    size_t opening_len;

    bool read_ahead;
    bool drained;       /* the socket had no more, earlier in this call */
    uint32_t records;   /* written under the present traffic key */
    fault failure;      /* lasts, once its status is not GKV_OK */
    tls_buffer in, out; /* last: all before them starts zeroed */
};

/* How OpenSSL reaches a session's buffers. */
BIO_METHOD *tls_transport_new(void);

/* A session that has no role yet. */
gkv_status tls_session_new(tls_session **out, tls_context *c, int fd, fault *err);

/* Sets `failure` from what OpenSSL reported. */
void tls_session_explain(tls_session *t);

/* The first cause in this thread's queue of OpenSSL errors. */
const char *tls_error_reason(void);
