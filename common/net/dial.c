#include "net/dial.h"

#include "base/clock.h"
#include "base/text.h"
#include "net/greeting.h"
#include "net/sharing.h"
#include "net/socket.h"
#include "net/tls_session.h"

#include <errno.h>
#include <netdb.h>
#include <poll.h>

enum {
    FIRST_PAUSE_US = 5000,
    LONGEST_PAUSE_US = 250000,
    ASK_EVERY_US = 100000,
    CONNECT_LIMIT_US = 5000000, /* then the next address, or a fresh look-up, gets its turn */
};

/* Within this file, GKV_E_LOST means that another try may succeed. */
typedef struct dialler {
    const address *to;
    hello greeting;
    const dial_config *config;
    uint64_t ask_at_us;
    bool resolver_busy; /* it said to ask again */
    bool is_answered;
    stream stream;
    int listener;     /* for shared memory, or -1 */
    fault no_sharing; /* why it is not offered */
} dialler;

/* Returns GKV_E_TIMEOUT, with `err` as it was, at `until_us` or at the deadline. */
static gkv_status wait_for(dialler *d, short events, uint64_t until_us, fault *err)
{
    const dial_config *config = d->config;
    until_us = min_u64(until_us, config->deadline_us);
    for (;;) {
        uint64_t now_us = clock_now_us();
        if (now_us >= d->ask_at_us) {
            if (config->give_up && config->give_up(config->arg))
                return fault_set(err, GKV_E_INTERRUPTED, "interrupted");
            d->ask_at_us = now_us + ASK_EVERY_US;
        }
        uint64_t wake_us = max_u64(now_us, min_u64(until_us, d->ask_at_us));
        struct pollfd watched = {.fd = d->stream.fd, .events = events};
        if (poll(&watched, 1, (int)ceil_div(wake_us - now_us, 1000)) > 0)
            return GKV_OK;
        if (clock_now_us() >= until_us)
            return GKV_E_TIMEOUT;
    }
}

static gkv_status wait_for_answer(dialler *d, fault *err)
{
    short events = stream_flush(&d->stream, err) == STREAM_AGAIN ? POLLOUT : POLLIN;
    gkv_status status = wait_for(d, events, UINT64_MAX, err);
    if (status == GKV_E_TIMEOUT)
        fault_format(err, status, "it takes connections, but does not answer");
    return status;
}

/* With nobody listening, TCP connects a socket to itself if it happens to get the port it dials. */
static bool is_own_peer(int fd)
{
    address local = address_local(fd), peer = address_peer(fd);
    return local.port == peer.port && strcmp(local.host, peer.host) == 0;
}

static gkv_status lost(int error_number, fault *err)
{
    char text[128];
    return fault_set(err, GKV_E_LOST, "%s", strerror_r(error_number, text, sizeof text));
}

static gkv_status connect_to(dialler *d, const struct addrinfo *candidate, fault *err)
{
    int fd = socket(candidate->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno == EAFNOSUPPORT ? lost(errno, err) : fault_errno(err, "cannot open a socket");
    d->stream.fd = fd;
    if (connect(fd, candidate->ai_addr, candidate->ai_addrlen) != 0 && errno != EINPROGRESS)
        return lost(errno, err);

    gkv_status status = wait_for(d, POLLOUT, clock_now_us() + CONNECT_LIMIT_US, err);
    if (status != GKV_OK)
        return status == GKV_E_TIMEOUT ? lost(ETIMEDOUT, err) : status;
    int failure = 0;
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &failure, &(socklen_t){sizeof failure});
    if (failure == 0 && is_own_peer(fd)) {
        /* A reset leaves no TIME_WAIT to keep the server from its port. */
        setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
        failure = ECONNREFUSED;
    }
    if (failure)
        return lost(failure, err);
    socket_tune(&d->stream);
    return GKV_OK;
}

static gkv_status connect_to_any(dialler *d, fault *err)
{
    struct addrinfo *candidates;
    gkv_status status = address_resolve(d->to, &candidates, err);
    d->resolver_busy = status == GKV_E_LOST;
    if (status != GKV_OK)
        return GKV_E_LOST; /* a cluster may publish the name once the server has started */
    status = GKV_E_LOST;
    for (const struct addrinfo *c = candidates; c && status == GKV_E_LOST; c = c->ai_next) {
        stream_close(&d->stream);
        status = connect_to(d, c, err);
    }
    freeaddrinfo(candidates);
    return status;
}

static gkv_status secure(dialler *d, fault *err)
{
    const char *host = d->config->any_host_name ? NULL : d->to->host;
    TRY(tls_session_dial(&d->stream.tls, d->config->security, d->stream.fd, host, err));
    int result;
    while ((result = tls_session_handshake(d->stream.tls, err)) == STREAM_AGAIN)
        TRY(wait_for_answer(d, err));
    return result == 0 ? GKV_OK : err->status;
}

static void withdraw_offer(dialler *d)
{
    sharing_stop_listening(d->listener);
    d->listener = -1;
    d->greeting.offer = (memory_offer){0};
}

static gkv_status greet(dialler *d, greeting_buffer *answer, fault *err)
{
    TRY(connect_to_any(d, err));
    if (d->config->security)
        TRY(secure(d, err));

    withdraw_offer(d);
    if (d->no_sharing.status == GKV_OK)
        d->listener = sharing_offer(&d->stream, &d->greeting.offer, &d->no_sharing);

    uint8_t bytes[GREETING_MAX_BYTES];
    writer w = WRITER_ON(bytes);
    hello_encode(&w, &d->greeting);
    TRY(greeting_write(&d->stream, &w, err));

    int result;
    answer->len = 0;
    while ((result = greeting_read(&d->stream, answer, err)) == STREAM_AGAIN)
        TRY(wait_for_answer(d, err));
    return result == 0 ? GKV_OK : err->status;
}

static gkv_status greet_until_answered(dialler *d, greeting_buffer *answer, fault *err)
{
    for (uint64_t pause_us = FIRST_PAUSE_US;; pause_us = min_u64(2 * pause_us, LONGEST_PAUSE_US)) {
        gkv_status status = greet(d, answer, err);
        if (status != GKV_E_LOST || (d->config->once && !d->resolver_busy))
            return status;
        stream_close(&d->stream);
        if (wait_for(d, 0, clock_now_us() + pause_us, err) == GKV_E_INTERRUPTED)
            return GKV_E_INTERRUPTED;
        if (clock_now_us() >= d->config->deadline_us)
            return GKV_E_TIMEOUT;
    }
}

static gkv_status get_welcome(dialler *d, dialled *out, fault *err)
{
    greeting_buffer buffer;
    TRY(greet_until_answered(d, &buffer, err));
    d->is_answered = true;
    out->own = address_local(d->stream.fd);
    return welcome_decode(&out->answer, buffer.data, buffer.len, err);
}

static gkv_status establish(dialler *d, dialled *out, fault *err)
{
    TRY(get_welcome(d, out, err));
    if (d->listener >= 0 && out->answer.ring_bytes) {
        stream_close(&d->stream);
        if (sharing_accept(d->listener, &d->greeting.offer, &d->stream, &(uint32_t){0},
                           &d->no_sharing) != GKV_OK)
            TRY(get_welcome(d, out, err));
    }
    if (d->no_sharing.status != GKV_OK)
        text_copy(out->answer.declined, sizeof out->answer.declined, d->no_sharing.message);
    if (d->stream.tls)
        tls_session_read_ahead(d->stream.tls);
    return GKV_OK;
}

gkv_status dial(const address *to, const hello *greeting, const dial_config *config, dialled *out,
                fault *err)
{
    dialler d = {
        to, *greeting, config, clock_now_us() + ASK_EVERY_US, .stream.fd = -1, .listener = -1};
    if (!config->shares_memory)
        fault_format(&d.no_sharing, GKV_E_UNSUPPORTED, "shared_memory=off");
    gkv_status status = to->port == 0
                            ? fault_set(err, GKV_E_INVALID, "port 0 is only for listening")
                            : establish(&d, out, err);
    withdraw_offer(&d);
    if (status != GKV_OK) {
        stream_close(&d.stream);
        if (!d.is_answered || !config->quotes_refusal)
            fault_format(err, status, "cannot connect to %s: %s", address_format(to).text,
                         err->message);
    }
    out->stream = d.stream;
    return status;
}
