/* Blocking POSTs of JSON to one server, over a connection that is kept open.
 *
 * One thread at a time may use a client, and the process must ignore SIGPIPE. */
#pragma once

#include "net/address.h"

#include <stdbool.h>

struct ssl_ctx_st;

typedef struct http_client http_client;

typedef struct http_post {
    const char *path, *body;
    bool repeatable;     /* it does no harm if it arrives twice */
    uint64_t timeout_us; /* for all but resolving a name, which has the system's limits */
    size_t max_reply_bytes;
} http_post;

typedef struct http_reply {
    bool sent; /* set on failure too: whether any of the request may have left */
    int code;
    const char *body; /* has no NUL, and lasts until the client's next call */
    size_t len_bytes;
} http_reply;

/* Connects to nothing yet. `tls` is NULL for plain text, and must outlive the client. */
gkv_status http_client_new(http_client **out, const address *server, struct ssl_ctx_st *tls,
                           fault *err);
void http_client_free(http_client *c);

/* Succeeds if there is a reply, whatever its code. Messages give the cause but not the server.
 *
 * GKV_E_TIMEOUT   the time passed
 * GKV_E_LOST      there is no connection, or it broke
 * GKV_E_DENIED    TLS failed
 * GKV_E_PROTOCOL  the reply is not HTTP, or is too long */
gkv_status http_client_post(http_client *c, const http_post *post, http_reply *reply, fault *err);
