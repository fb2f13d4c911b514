#include "net/stream.h"

#include "net/shared_link.h"
#include "net/socket.h"
#include "net/tls_session.h"

#include <unistd.h>

ssize_t stream_read(stream *s, const struct iovec *iov, int count, fault *err)
{
    if (s->shared)
        return shared_link_read(s->shared, iov, count, err);
    return s->tls ? tls_session_read(s->tls, iov, count, err) : socket_read(s->fd, iov, count, err);
}

ssize_t stream_write(stream *s, const struct iovec *iov, int count, fault *err)
{
    if (s->shared)
        return shared_link_write(s->shared, iov, count, err);
    return s->tls ? tls_session_write(s->tls, iov, count, err)
                  : socket_write(s->fd, iov, count, err);
}

int stream_flush(stream *s, fault *err)
{
    return s->tls ? tls_session_flush(s->tls, err) : 0;
}

/* Sends nothing, not even TLS's close_notify: frames show whether the stream was cut short, and the
 * child of a fork() must leave its parent's connection alone. */
void stream_close(stream *s)
{
    tls_session_free(s->tls);
    shared_link_free(s->shared);
    if (s->fd >= 0)
        close(s->fd);
    *s = (stream){.fd = -1};
}
