/* A connected, non-blocking TCP socket, with or without TLS, or shared memory. It never raises
 * SIGPIPE. One thread uses a stream at a time; it may be copied to move it to a new owner. */
#pragma once

#include "base/fault.h"

#include <sys/types.h>
#include <sys/uio.h>

typedef struct tls_session tls_session;
typedef struct shared_link shared_link;

typedef struct stream {
    int fd;           /* -1 when closed */
    tls_session *tls; /* NULL for plain text */
    bool within_host;
    shared_link *shared; /* if so, `fd` is only its doorbell */
} stream;

enum {
    STREAM_AGAIN = -1,  /* wait until the socket is ready */
    STREAM_CLOSED = -2, /* the end of the stream or an error; the fault says which */
};

/* Each returns a positive count of bytes, or one of the above.
 *
 * A read that fills less than `iov` has drained the stream, and after a read that fills it there
 * may be more that the socket's readiness does not show. A write that takes less than `iov` has
 * filled the socket. What a write took may be freed at once; what it did not may be withdrawn. */
ssize_t stream_read(stream *s, const struct iovec *iov, int count, fault *err);
ssize_t stream_write(stream *s, const struct iovec *iov, int count, fault *err);

/* Sends what TLS took but still holds. Returns 0 when nothing is held, or one of the above. */
int stream_flush(stream *s, fault *err);

/* Harmless on a closed stream. */
void stream_close(stream *s);
