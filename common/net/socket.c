#include "net/socket.h"

#include "net/address.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define NEAR_ROUND_TRIP_US 1000

static bool stays_on_this_host(int fd)
{
    address local = address_local(fd), peer = address_peer(fd);
    return address_is_loopback(&peer) || strcmp(local.host, peer.host) == 0;
}

/* BBR remembers a link's rate for ten round trips. Where those are this short, it forgets it
 * between two frames, and then holds the next one back for tens of milliseconds. */
static bool is_too_near_for_bbr(int fd)
{
    char algorithm[16] = "";
    struct tcp_info info;
    return getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, algorithm,
                      &(socklen_t){sizeof algorithm - 1}) == 0 &&
           strcmp(algorithm, "bbr") == 0 &&
           getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
           info.tcpi_rtt > 0 && info.tcpi_rtt < NEAR_ROUND_TRIP_US;
}

/* Buffer sizes are left alone: setting one turns the kernel's own tuning off. */
void socket_tune(stream *s)
{
    setsockopt(s->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    s->within_host = stays_on_this_host(s->fd);
    /* Within a host there is no congestion to control, and the timers by which BBR paces packets
     * take a fifth of the CPU. Reno is the one algorithm that every process may choose. */
    if (s->within_host || is_too_near_for_bbr(s->fd))
        setsockopt(s->fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
    /* Little may wait unsent in the kernel, or urgent frames could not overtake bulk. */
    if (!s->within_host)
        setsockopt(s->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){128 * KIB}, sizeof(int));
}

static ssize_t failure(fault *err)
{
    if (errno == EAGAIN)
        return STREAM_AGAIN;
    char text[128];
    fault_format(err, GKV_E_LOST, "%s", strerror_r(errno, text, sizeof text));
    return STREAM_CLOSED;
}

static struct msghdr message_of(const struct iovec *iov, int count)
{
    return (struct msghdr){.msg_iov = (struct iovec *)iov, .msg_iovlen = (size_t)count};
}

ssize_t socket_read(int fd, const struct iovec *iov, int count, fault *err)
{
    struct msghdr message = message_of(iov, count);
    ssize_t got = TEMP_FAILURE_RETRY(count == 1 ? recv(fd, iov->iov_base, iov->iov_len, 0)
                                                : recvmsg(fd, &message, 0));
    if (got == 0) {
        fault_format(err, GKV_E_LOST, "the connection was closed");
        return STREAM_CLOSED;
    }
    return got > 0 ? got : failure(err);
}

ssize_t socket_write(int fd, const struct iovec *iov, int count, fault *err)
{
    struct msghdr message = message_of(iov, count);
    ssize_t sent =
        TEMP_FAILURE_RETRY(count == 1 ? send(fd, iov->iov_base, iov->iov_len, MSG_NOSIGNAL)
                                      : sendmsg(fd, &message, MSG_NOSIGNAL));
    return sent >= 0 ? sent : failure(err);
}

static int listen_on(const struct addrinfo *where)
{
    int fd = socket(where->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (where->ai_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    /* The kernel cuts the backlog down to net.core.somaxconn. */
    if (bind(fd, where->ai_addr, where->ai_addrlen) == 0 && listen(fd, UINT16_MAX) == 0)
        return fd;
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

int socket_open_listener(const struct addrinfo *candidates)
{
    for (;; candidates = candidates->ai_next) {
        int fd = listen_on(candidates);
        if (fd >= 0 || !candidates->ai_next || (errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT))
            return fd;
    }
}
