#include "server/cluster/http_client.h"

#include "base/clock.h"
#include "base/text.h"
#include "net/tls.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/bufferevent_ssl.h>
#include <event2/event.h>
#include <event2/http.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <string.h>

#define MAX_HEADER_BYTES (16 * KIB)
#define MAX_ADDRESSES 8 /* of one name */

/* One request on one connection. */
typedef struct exchange {
    bool sent, ended;
    int code; /* 0 without a whole reply */
    enum evhttp_request_error error;
    int system_error;
} exchange;

struct http_client {
    address server;
    SSL_CTX *tls;
    struct event_base *base;
    struct event *deadline; /* pending for as long as the call has time */
    struct evbuffer *body;  /* of the last reply */
    size_t address_turn;    /* which of the name's addresses to try first */

    struct evhttp_connection *connection; /* NULL if there is none */
    bool closed; /* libevent would reconnect, but with a used TLS session and with Nagle's delay */
    exchange exchange;
};

static bool has_time(const http_client *c)
{
    return evtimer_pending(c->deadline, NULL);
}

static void on_deadline(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what, (void)arg; /* it has only to end the loop's wait */
}

static void on_close(struct evhttp_connection *connection, void *arg)
{
    (void)connection;
    ((http_client *)arg)->closed = true;
}

/* libevent holds a request back until the connection is made and secured. */
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change, void *arg)
{
    (void)output;
    if (change->n_added > 0)
        ((exchange *)arg)->sent = true;
}

static void on_error(enum evhttp_request_error error, void *arg)
{
    exchange *x = &((http_client *)arg)->exchange;
    x->error = error;
    x->system_error = errno;
}

static void on_end(struct evhttp_request *request, void *arg)
{
    http_client *c = arg;
    c->exchange.ended = true;
    if (!request)
        return;
    c->exchange.code = evhttp_request_get_response_code(request);
    if (c->exchange.code == 0) /* how libevent reports this one error */
        c->exchange.system_error = ECONNREFUSED;
    evbuffer_add_buffer(c->body, evhttp_request_get_input_buffer(request));
}

static void hang_up(http_client *c)
{
    if (!c->connection)
        return;
    evhttp_connection_free(c->connection);
    c->connection = NULL;
    event_base_loop(c->base, EVLOOP_NONBLOCK); /* which closes the socket */
}

static struct bufferevent *new_transport(const http_client *c)
{
    const int options = BEV_OPT_CLOSE_ON_FREE | BEV_OPT_DEFER_CALLBACKS;
    if (!c->tls)
        return bufferevent_socket_new(c->base, -1, options);
    SSL *ssl = SSL_new(c->tls);
    if (ssl && tls_expect_host(ssl, c->server.host))
        return bufferevent_openssl_socket_new(c->base, -1, ssl, BUFFEREVENT_SSL_CONNECTING,
                                              options);
    SSL_free(ssl);
    return NULL;
}

/* The first request makes it connect. */
static gkv_status new_connection(http_client *c, const address *ip, fault *err)
{
    struct bufferevent *transport = new_transport(c);
    if (!transport)
        return fault_no_memory(err);
    if (evbuffer_add_cb(bufferevent_get_output(transport), on_output, &c->exchange))
        c->connection =
            evhttp_connection_base_bufferevent_new(c->base, NULL, transport, ip->host, ip->port);
    if (!c->connection) {
        bufferevent_free(transport);
        return fault_no_memory(err);
    }
    c->closed = false;
    evhttp_connection_set_closecb(c->connection, on_close, c);
    evhttp_connection_set_max_headers_size(c->connection, MAX_HEADER_BYTES);
    return GKV_OK;
}

static void tune_socket(const http_client *c)
{
    int fd = bufferevent_getfd(evhttp_connection_get_bufferevent(c->connection));
    if (fd < 0)
        return;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    evutil_make_socket_closeonexec(fd);
}

static gkv_status start_request(http_client *c, const http_post *post, fault *err)
{
    struct evhttp_request *request = evhttp_request_new(on_end, c);
    if (!request)
        return fault_no_memory(err);
    evhttp_request_set_error_cb(request, on_error);
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    if (evhttp_add_header(headers, "Host", address_format(&c->server).text) != 0 ||
        evhttp_add_header(headers, "Content-Type", "application/json") != 0 ||
        evbuffer_add(evhttp_request_get_output_buffer(request), post->body, strlen(post->body))) {
        evhttp_request_free(request);
        return fault_no_memory(err);
    }
    evhttp_connection_set_max_body_size(c->connection, (ev_ssize_t)post->max_reply_bytes);
    if (evhttp_make_request(c->connection, request, EVHTTP_REQ_POST, post->path) != 0)
        return fault_errno(err, "cannot make a request");
    return GKV_OK;
}

/* GKV_OK if it was not TLS that failed. */
static gkv_status explain_tls(const http_client *c, fault *err)
{
    struct bufferevent *transport = evhttp_connection_get_bufferevent(c->connection);
    long verdict = SSL_get_verify_result(bufferevent_openssl_get_ssl(transport));
    if (verdict != X509_V_OK)
        return fault_set(err, GKV_E_DENIED, "its certificate is not accepted: %s",
                         X509_verify_cert_error_string(verdict));
    for (unsigned long code; (code = bufferevent_get_openssl_error(transport));) {
        const char *reason = ERR_reason_error_string(code);
        if (reason && ERR_GET_LIB(code) == ERR_LIB_SSL &&
            ERR_GET_REASON(code) != SSL_R_UNEXPECTED_EOF_WHILE_READING)
            return fault_set(err, GKV_E_DENIED,
                             "TLS failed (%s): check that it serves https, and whether it wants a "
                             "client certificate",
                             reason);
    }
    return GKV_OK;
}

static gkv_status explain(const http_client *c, const http_post *post, fault *err)
{
    const exchange *x = &c->exchange;
    if (!x->ended)
        return fault_set(err, GKV_E_TIMEOUT, "timed out after %s without %s",
                         text_duration(post->timeout_us).text,
                         x->sent ? "an answer" : "a connection");
    if (c->tls)
        TRY(explain_tls(c, err));
    if (x->error == EVREQ_HTTP_INVALID_HEADER)
        return fault_set(err, GKV_E_PROTOCOL, "the reply is not HTTP");
    if (x->error == EVREQ_HTTP_DATA_TOO_LONG)
        return fault_set(err, GKV_E_PROTOCOL, "the reply is malformed or longer than %s",
                         text_size(post->max_reply_bytes).text);
    if (x->sent)
        return fault_set(err, GKV_E_LOST, "the connection closed without an answer");
    bool known =
        x->system_error != 0 && x->system_error != EAGAIN && x->system_error != EINPROGRESS;
    return fault_set(err, GKV_E_LOST, "cannot connect: %s",
                     known ? strerror(x->system_error) : "the connection closed");
}

/* A failure leaves no connection, so that a late reply cannot be taken for the next request's. */
static gkv_status converse(http_client *c, const http_post *post, fault *err)
{
    c->exchange = (exchange){.error = EVREQ_HTTP_EOF};
    evbuffer_drain(c->body, evbuffer_get_length(c->body));
    gkv_status status = start_request(c, post, err);
    if (status == GKV_OK && !c->exchange.sent)
        tune_socket(c);
    while (status == GKV_OK && !c->exchange.ended && has_time(c))
        if (event_base_loop(c->base, EVLOOP_ONCE) < 0)
            status = fault_errno(err, "cannot wait for the reply");
    if (status == GKV_OK && c->exchange.code == 0)
        status = explain(c, post, err);
    if (status != GKV_OK)
        hang_up(c);
    return status;
}

static gkv_status resolve(const address *name, address ips[MAX_ADDRESSES], size_t *count,
                          fault *err)
{
    struct addrinfo *found;
    TRY(address_resolve(name, &found, err));
    *count = 0;
    for (const struct addrinfo *a = found; a && *count < MAX_ADDRESSES; a = a->ai_next)
        ips[(*count)++] = address_from_socket(a->ai_addr);
    freeaddrinfo(found);
    return GKV_OK;
}

static void allow_time(http_client *c, uint64_t timeout_us)
{
    struct timeval timeout = timeval_from_us(timeout_us);
    evtimer_add(c->deadline, &timeout);
}

/* Tries the server's addresses until one takes the request. */
static gkv_status converse_anew(http_client *c, const http_post *post, uint64_t left_us, fault *err)
{
    address ips[MAX_ADDRESSES];
    size_t count;
    TRY(resolve(&c->server, ips, &count, err));
    allow_time(c, left_us);
    gkv_status status = fault_set(err, GKV_E_LOST, "'%s' has no address", c->server.host);
    for (size_t i = 0; i < count; i++) {
        TRY(new_connection(c, &ips[c->address_turn % count], err));
        status = converse(c, post, err);
        if (status == GKV_OK || status == GKV_E_DENIED)
            break;
        c->address_turn++;
        if (c->exchange.sent || !has_time(c))
            break;
    }
    return status;
}

static gkv_status deliver(http_client *c, const http_post *post, fault *err)
{
    c->exchange.sent = false;
    event_base_loop(c->base, EVLOOP_NONBLOCK); /* to learn of a close since the last call */
    if (c->closed)
        hang_up(c);
    if (!c->connection)
        return converse_anew(c, post, post->timeout_us, err);

    uint64_t start_us = clock_now_us();
    allow_time(c, post->timeout_us);
    gkv_status status = converse(c, post, err);
    uint64_t spent_us = clock_now_us() - start_us;
    /* The close may have been on its way, or the server's machine may have been restarted. */
    if (status == GKV_E_LOST && post->repeatable && spent_us < post->timeout_us)
        return converse_anew(c, post, post->timeout_us - spent_us, err);
    return status;
}

gkv_status http_client_post(http_client *c, const http_post *post, http_reply *reply, fault *err)
{
    gkv_status status = deliver(c, post, err);
    evtimer_del(c->deadline);
    *reply = (http_reply){.sent = c->exchange.sent, .code = c->exchange.code};
    if (status != GKV_OK)
        return status;
    reply->len_bytes = evbuffer_get_length(c->body);
    reply->body = reply->len_bytes ? (const char *)evbuffer_pullup(c->body, -1) : "";
    return reply->body ? GKV_OK : fault_no_memory(err);
}

gkv_status http_client_new(http_client **out, const address *server, SSL_CTX *tls, fault *err)
{
    http_client *c = *out = calloc(1, sizeof *c);
    if (!c)
        return fault_no_memory(err);
    c->server = *server;
    c->tls = tls;
    c->body = evbuffer_new();
    c->base = event_base_new();
    c->deadline = c->base ? evtimer_new(c->base, on_deadline, NULL) : NULL;
    if (c->body && c->deadline)
        return GKV_OK;
    gkv_status status = fault_errno(err, "cannot make an event loop");
    http_client_free(c);
    *out = NULL;
    return status;
}

void http_client_free(http_client *c)
{
    if (!c)
        return;
    hang_up(c);
    if (c->deadline)
        event_free(c->deadline);
    if (c->base)
        event_base_free(c->base);
    if (c->body)
        evbuffer_free(c->body);
    free(c);
}
