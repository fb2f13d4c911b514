#include "net/acceptor.h"

#include "base/clock.h"
#include "base/list.h"
#include "base/text.h"
#include "net/greeting.h"
#include "net/sharing.h"
#include "net/socket.h"
#include "net/tls_session.h"

#include <errno.h>
#include <event2/event.h>
#include <netdb.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    DEFAULT_MAX_PENDING = 1024,
    DEFAULT_HANDSHAKE_TIMEOUT_US = 10000000,
    ACCEPTS_PER_TURN = 64,
    TICK_US = 50000,
    EVICT_AFTER_US = 1000000, /* when there is no room, an older handshake gives way to a new one */
    WARNINGS_PER_MINUTE = 60,
    LOOKUPS = 3,
    LOOKUP_PAUSE_US = 100000,
};

struct acceptor {
    acceptor_config config;
    struct event_base *base;
    int fd;
    struct event *listener;
    struct event *tick; /* runs while there are handshakes, or the listener is paused */
    list handshakes;    /* oldest first */
    acceptor_stats stats;
    uint64_t warnings, warnings_since_us;
};

typedef enum phase {
    OPENING, /* the first byte will tell TLS from plain text */
    SECURING,
    GREETING,
    LINGERING, /* refused: closing with input unread would reset the connection, and lose why */
} phase;

typedef struct handshake {
    list node;
    acceptor *owner;
    struct event *event;
    phase phase;
    uint64_t since_us;
    arrival client;
    greeting_buffer buffer;
} handshake;

/* Anyone who can reach the port can cause these, so they are rationed. */
static void warn(acceptor *a, const fault *what)
{
    uint64_t now_us = clock_now_us();
    if (a->warnings == 0 || now_us - a->warnings_since_us >= 60000000) {
        a->warnings = 0;
        a->warnings_since_us = now_us;
    }
    if (a->config.log && ++a->warnings <= WARNINGS_PER_MINUTE)
        log_warn(a->config.log, "%s%s", what->message,
                 a->warnings == WARNINGS_PER_MINUTE ? " (no more of these for a minute)" : "");
}

static void handshake_free(handshake *h)
{
    h->owner->stats.pending--;
    list_remove(&h->node);
    if (h->event)
        event_free(h->event);
    stream_close(&h->client.stream);
    free(h);
}

static void send_refusal(stream *s, const fault *why)
{
    uint8_t bytes[GREETING_MAX_BYTES];
    writer w = WRITER_ON(bytes);
    refusal_encode(&w, why);
    greeting_write(s, &w, &(fault){0}); /* fails if TLS did, which has sent an alert instead */
}

static void refuse(handshake *h, fault *why)
{
    acceptor *a = h->owner;
    send_refusal(&h->client.stream, why);
    shutdown(h->client.stream.fd, SHUT_WR);
    h->phase = LINGERING;
    ++*(why->status == GKV_E_DENIED ? &a->stats.denied : &a->stats.malformed);
    fault_prefix(why, "refused %s", address_format(&h->client.peer).text);
    warn(a, why);
}

/* Each step returns 0 if it has moved on to the next phase, or as stream_read(). */

static int step_opening(handshake *h, fault *err)
{
    stream *s = &h->client.stream;
    tls_context *security = h->owner->config.security;
    uint8_t first;
    ssize_t got = recv(s->fd, &first, 1, MSG_PEEK);
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return STREAM_AGAIN;

    gkv_status status = GKV_OK;
    if (got <= 0)
        status = fault_set(err, GKV_E_LOST, "the connection was closed");
    else if (first == TLS_HANDSHAKE_RECORD && !security)
        status = fault_set(err, GKV_E_DENIED, "the client uses TLS, but the server does not");
    else if (first == TLS_HANDSHAKE_RECORD)
        status = tls_session_accept(&s->tls, security, s->fd, err);
    h->phase = s->tls ? SECURING : GREETING;
    return status == GKV_OK ? 0 : STREAM_CLOSED;
}

static int step_securing(handshake *h, fault *err)
{
    int result = tls_session_handshake(h->client.stream.tls, err);
    if (result == 0)
        h->phase = GREETING;
    return result;
}

static gkv_status admit(handshake *h, fault *err)
{
    arrival *client = &h->client;
    client->rights = GRANT_ALL;
    if (client->stream.tls)
        TRY(tls_session_grant(client->stream.tls, &client->rights, err));
    else if (h->owner->config.security)
        return fault_set(err, GKV_E_DENIED,
                         "the server requires TLS: give key_file, or tls_ca, tls_cert and tls_key");
    return hello_decode(&client->greeting, h->buffer.data, h->buffer.len, err);
}

/* Returns 0 when the client is admitted. */
static int advance(handshake *h, fault *err)
{
    int result = 0;
    if (h->phase == OPENING)
        result = step_opening(h, err);
    if (result == 0 && h->phase == SECURING)
        result = step_securing(h, err);
    if (result == 0)
        result = greeting_read(&h->client.stream, &h->buffer, err);
    return result == 0 && admit(h, err) != GKV_OK ? STREAM_CLOSED : result;
}

static void hand_over(handshake *h)
{
    acceptor *a = h->owner;
    arrival client = h->client;
    if (client.stream.tls)
        tls_session_read_ahead(client.stream.tls);
    h->client.stream = (stream){.fd = -1};
    handshake_free(h);
    a->stats.greeted++;
    a->config.arrived(a->config.arg, &client);
}

static void on_handshake_ready(evutil_socket_t fd, short events, void *arg);

static void watch(handshake *h)
{
    stream *s = &h->client.stream;
    bool writing = h->phase != LINGERING && stream_flush(s, &(fault){0}) == STREAM_AGAIN;
    if (h->event)
        event_free(h->event);
    h->event =
        event_new(h->owner->base, s->fd, writing ? EV_WRITE : EV_READ, on_handshake_ready, h);
    if (!h->event || event_add(h->event, NULL) != 0)
        handshake_free(h);
}

static void on_handshake_ready(evutil_socket_t fd, short events, void *arg)
{
    (void)events;
    handshake *h = arg;
    fault err;
    if (h->phase == LINGERING) {
        struct iovec sink = {h->buffer.data, sizeof h->buffer.data};
        (socket_read(fd, &sink, 1, &err) == STREAM_CLOSED ? handshake_free : watch)(h);
        return;
    }
    int result = advance(h, &err);
    if (result == 0) {
        hand_over(h);
    } else if (result == STREAM_CLOSED && err.status == GKV_E_LOST) {
        handshake_free(h); /* a probe of the port, or a client that gave up */
    } else {
        if (result == STREAM_CLOSED)
            refuse(h, &err);
        watch(h);
    }
}

static void start_handshake(acceptor *a, int fd)
{
    handshake *h = calloc(1, sizeof *h);
    if (!h) {
        close(fd);
        return;
    }
    h->owner = a;
    h->since_us = clock_now_us();
    h->client.stream.fd = fd;
    socket_tune(&h->client.stream);
    h->client.peer = address_peer(fd);
    list_append(&a->handshakes, &h->node);
    a->stats.pending++;
    watch(h);
}

/* Drops the oldest handshake if it has taken `limit_us`, and says whether it did. */
static bool expire_oldest(acceptor *a, uint64_t limit_us)
{
    handshake *h = LIST_HEAD_OF(&a->handshakes, handshake, node);
    if (!h || clock_now_us() - h->since_us < limit_us)
        return false;
    if (h->phase != LINGERING) {
        fault what;
        fault_format(&what, GKV_E_TIMEOUT, "dropped %s: no hello within %s",
                     address_format(&h->client.peer).text, text_duration(limit_us).text);
        warn(a, &what);
        a->stats.timed_out++;
    }
    handshake_free(LIST_POP(&a->handshakes, handshake, node));
    return true;
}

static void keep_ticking(acceptor *a)
{
    struct timeval interval = timeval_from_us(TICK_US);
    if (!evtimer_pending(a->tick, NULL))
        evtimer_add(a->tick, &interval);
}

static void on_tick(evutil_socket_t fd, short events, void *arg)
{
    (void)fd, (void)events;
    acceptor *a = arg;
    while (expire_oldest(a, a->config.handshake_timeout_us))
        continue;
    if (event_add(a->listener, NULL) != 0 || a->stats.pending > 0)
        keep_ticking(a);
}

/* Returns false if there is no room for another connection now. */
static bool accept_some(acceptor *a)
{
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        /* Only at first is it certain that a client is waiting, and worth making room for. */
        if (a->stats.pending >= a->config.max_pending &&
            (i > 0 || !expire_oldest(a, EVICT_AFTER_US)))
            return i > 0;
        int fd = accept4(a->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd >= 0) {
            start_handshake(a, fd);
        } else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
            if (i > 0)
                return true;
            fault what;
            fault_format_errno(&what, "cannot accept a connection");
            warn(a, &what);
            return expire_oldest(a, EVICT_AFTER_US);
        } else if (errno == EAGAIN) {
            break;
        }
    }
    return true;
}

static void on_connection(evutil_socket_t fd, short events, void *arg)
{
    (void)fd, (void)events;
    acceptor *a = arg;
    if (!accept_some(a))
        event_del(a->listener); /* clients wait in the backlog until the next tick */
    keep_ticking(a);
}

static gkv_status resolve_patiently(const address *a, struct addrinfo **candidates, fault *err)
{
    for (int lookups = 1; address_resolve(a, candidates, err) != GKV_OK; lookups++) {
        if (err->status != GKV_E_LOST || lookups == LOOKUPS)
            return err->status = GKV_E_SYSTEM;
        usleep(LOOKUP_PAUSE_US);
    }
    return GKV_OK;
}

/* Resolves once, so that the addresses that are checked are the ones that are bound. */
static gkv_status resolve_and_check(const acceptor_config *config, struct addrinfo **candidates,
                                    fault *err)
{
    address_text where = address_format(&config->listen);
    if (config->security && !tls_context_can_accept(config->security))
        return fault_set(err, GKV_E_INVALID,
                         "cannot listen on %s: a certificate authority alone is not enough, TLS "
                         "needs a certificate and its private key too",
                         where.text);
    if (resolve_patiently(&config->listen, candidates, err) != GKV_OK)
        return fault_prefix(err, "cannot listen on %s", where.text);
    if (config->insecure || tls_context_checks_clients(config->security))
        return GKV_OK;
    for (const struct addrinfo *c = *candidates; c; c = c->ai_next) {
        address numeric = address_from_socket(c->ai_addr);
        if (!address_is_loopback(&numeric)) {
            freeaddrinfo(*candidates);
            return fault_set(err, GKV_E_DENIED, "cannot listen on %s without authentication: %s",
                             where.text, config->remedy);
        }
    }
    return GKV_OK;
}

gkv_status acceptor_check(const acceptor_config *config, fault *err)
{
    struct addrinfo *candidates;
    if (resolve_and_check(config, &candidates, err) != GKV_OK)
        return err->status;
    freeaddrinfo(candidates);
    return GKV_OK;
}

gkv_status acceptor_listen(const acceptor_config *config, int *fd, fault *err)
{
    struct addrinfo *candidates;
    if (resolve_and_check(config, &candidates, err) != GKV_OK)
        return err->status;
    *fd = socket_open_listener(candidates);
    if (*fd < 0)
        fault_format_errno(err, "cannot listen on %s", address_format(&config->listen).text);
    freeaddrinfo(candidates);
    return *fd < 0 ? GKV_E_SYSTEM : GKV_OK;
}

static gkv_status start_listening(acceptor *a, fault *err)
{
    TRY(acceptor_listen(&a->config, &a->fd, err));
    a->listener = event_new(a->base, a->fd, EV_READ | EV_PERSIST, on_connection, a);
    a->tick = evtimer_new(a->base, on_tick, a);
    if (!a->listener || !a->tick || event_add(a->listener, NULL) != 0)
        return fault_no_memory(err);
    return GKV_OK;
}

gkv_status acceptor_new(acceptor **out, struct event_base *base, const acceptor_config *config,
                        fault *err)
{
    *out = NULL;
    acceptor *a = malloc(sizeof *a);
    if (!a)
        return fault_no_memory(err);
    *a = (acceptor){.config = *config, .base = base, .fd = -1};
    list_init(&a->handshakes);
    tls_context_ref(config->security);
    if (config->max_pending == 0)
        a->config.max_pending = DEFAULT_MAX_PENDING;
    if (config->handshake_timeout_us == 0)
        a->config.handshake_timeout_us = DEFAULT_HANDSHAKE_TIMEOUT_US;

    gkv_status status = start_listening(a, err);
    if (status == GKV_OK)
        *out = a;
    else
        acceptor_free(a);
    return status;
}

void acceptor_free(acceptor *a)
{
    if (!a)
        return;
    LIST_EACH (handshake, h, &a->handshakes, node)
        handshake_free(h);
    if (a->listener)
        event_free(a->listener);
    if (a->tick)
        event_free(a->tick);
    if (a->fd >= 0)
        close(a->fd);
    tls_context_unref(a->config.security);
    free(a);
}

void acceptor_close_descriptors(acceptor *a)
{
    if (!a)
        return;
    LIST_EACH (handshake, h, &a->handshakes, node)
        close(h->client.stream.fd);
    close(a->fd);
}

address acceptor_address(const acceptor *a)
{
    return address_local(a->fd);
}

void acceptor_set_security(acceptor *a, tls_context *security)
{
    tls_context *old = a->config.security;
    a->config.security = tls_context_ref(security);
    tls_context_unref(old);
}

acceptor_stats acceptor_get_stats(const acceptor *a)
{
    return a->stats;
}

gkv_status acceptor_welcome(arrival *client, welcome answer, fault *err)
{
    const memory_offer *offer = &client->greeting.offer;
    stream shared = {.fd = -1};
    if (*offer->from &&
        sharing_grant(&client->stream, offer, answer.ring_bytes, &shared, err) != GKV_OK)
        text_copy(answer.declined, sizeof answer.declined, err->message);
    answer.ring_bytes = shared.shared ? answer.ring_bytes : 0;

    uint8_t bytes[GREETING_MAX_BYTES];
    writer w = WRITER_ON(bytes);
    welcome_encode(&w, &answer);
    gkv_status status = greeting_write(&client->stream, &w, err);
    if (shared.shared) {
        stream_close(&client->stream);
        client->stream = shared;
    }
    if (status != GKV_OK)
        stream_close(&client->stream);
    return status;
}

void acceptor_refuse(stream *s, const fault *why)
{
    send_refusal(s, why);
    stream_close(s);
}
