#include "server/notify.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

void notifier_init(notifier *n, const logger *log)
{
    *n = (notifier){.fd = -1, .log = log};
    const char *path = getenv("NOTIFY_SOCKET");
    if (!path || !*path)
        return;
    n->fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    const char *interval = getenv("WATCHDOG_USEC"), *pid = getenv("WATCHDOG_PID");
    if (interval && (!pid || strtol(pid, NULL, 10) == getpid()))
        n->watchdog_us = strtoull(interval, NULL, 10);
}

void notifier_fini(notifier *n)
{
    if (n->fd >= 0)
        close(n->fd);
}

void notifier_send(const notifier *n, const char *state)
{
    const char *path = getenv("NOTIFY_SOCKET");
    if (n->fd < 0 || !path)
        return;
    struct sockaddr_un to = {.sun_family = AF_UNIX};
    size_t len = strnlen(path, sizeof to.sun_path);
    memcpy(to.sun_path, path, len);
    if (*path == '@') /* an abstract name */
        to.sun_path[0] = '\0';
    if (sendto(n->fd, state, strlen(state), MSG_NOSIGNAL, (struct sockaddr *)&to,
               (socklen_t)(offsetof(struct sockaddr_un, sun_path) + len)) < 0)
        log_warn(n->log, "cannot notify the service manager at %s: %s", path, strerror(errno));
}
