#include "tests/support/socket.h"

#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <arpa/inet.h>
#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static struct sockaddr_in loopback(int port)
{
    return (struct sockaddr_in){.sin_family = AF_INET,
                                .sin_port = htons((uint16_t)port),
                                .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static int bind_free_port(int *port)
{
    struct sockaddr_in address = loopback(0);
    socklen_t len = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
    CHECK(bind(fd, (struct sockaddr *)&address, len) == 0);
    CHECK(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0);
    CHECK(getsockname(fd, (struct sockaddr *)&address, &len) == 0);
    *port = ntohs(address.sin_port);
    return fd;
}

int socket_reserve_port(void)
{
    int port;
    bind_free_port(&port);
    return port;
}

const char *socket_reserve_address(void)
{
    return scratch_text("127.0.0.1:%d", socket_reserve_port());
}

int socket_listen(int *port)
{
    int fd = bind_free_port(port);
    CHECK(listen(fd, SOMAXCONN) == 0);
    return fd;
}

int socket_connect(int port)
{
    struct sockaddr_in address = loopback(port);
    struct timeval patience = {.tv_sec = PATIENCE_S};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0);
    CHECK_THAT(connect(fd, (struct sockaddr *)&address, sizeof address) == 0, "port %d: %s", port,
               strerror(errno));
    return fd;
}

bool socket_send(int fd, const void *data, size_t len_bytes)
{
    return send(fd, data, len_bytes, MSG_NOSIGNAL) == (ssize_t)len_bytes;
}

bool socket_receive(int fd, void *data, size_t len_bytes)
{
    return len_bytes == 0 || recv(fd, data, len_bytes, MSG_WAITALL) == (ssize_t)len_bytes;
}

void socket_await_close(int fd)
{
    char discarded[4096];
    ssize_t got;
    do
        got = recv(fd, discarded, sizeof discarded, 0);
    while (got > 0);
    CHECK_THAT(got == 0 || errno == ECONNRESET, "the peer did not close: %s", strerror(errno));
    close(fd);
}
