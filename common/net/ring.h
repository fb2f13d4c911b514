/* One direction of a stream in memory that two processes share.
 *
 * The other process can change any of it at any time. So each end keeps its own position to itself,
 * and checks the other's. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

/* Zero at first. Each has a pair of cache lines, which processors fetch together. */
typedef struct ring_counters {
    _Alignas(128) _Atomic uint64_t written_bytes;
    _Alignas(128) _Atomic uint64_t read_bytes;
} ring_counters;

/* One end's view. */
typedef struct ring {
    ring_counters *counters;
    uint8_t *data;     /* for a reader that peeks, followed by a second mapping of itself */
    size_t size_bytes; /* a power of two */
    uint64_t position;
} ring;

/* What the reader can read, and the writer write; -1 if the other end's counter is impossible. */
ssize_t ring_readable(const ring *r);
ssize_t ring_writable(const ring *r);

/* The next bytes where they lie, and reading past them. Only
 * bytes that mean something whatever they are may be used so, and others must be copied first. */
uint8_t *ring_peek(const ring *r);
void ring_skip(ring *r, size_t len);

/* How far a copy has got in a list of buffers. */
typedef struct iov_cursor {
    const struct iovec *iov, *end;
    size_t offset;
} iov_cursor;

/* Each copies at most `most` bytes, which must be no more than the above gave, shows the other end
 * that it has, and returns how many. */
size_t ring_read(ring *r, iov_cursor *to, size_t most);
size_t ring_write(ring *r, iov_cursor *from, size_t most);
