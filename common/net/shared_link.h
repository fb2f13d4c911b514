/* A stream between two processes of one host: a ring for each direction, and a Unix socket that is
 * its doorbell and tells of the other end's death.
 *
 * An end that is awake looks at the rings, and costs the other no system call. Before it sleeps on
 * the socket it says so, and is rung once. */
#pragma once

#include "base/fault.h"

#include <sys/types.h>
#include <sys/uio.h>

#define MIN_RING_BYTES (64 * KIB)
#define MAX_RING_BYTES (512 * KIB) /* larger ones push the tensors out of the cache */

typedef struct shared_link shared_link;

/* The size of the memory for rings of that size, a power of two within the limits above. */
size_t shared_link_bytes(size_t ring_bytes);

/* Maps the memory, and takes neither descriptor over. NULL with errno set on failure. Both ends
 * begin asleep. A child of fork() does not get the mapping. */
shared_link *shared_link_new(int memory_fd, size_t ring_bytes, int bell_fd, bool is_server);
void shared_link_free(shared_link *l); /* accepts NULL */

/* As stream_read() and stream_write(). What was written before the other end went is still read. */
ssize_t shared_link_read(shared_link *l, const struct iovec *iov, int count, fault *err);
ssize_t shared_link_write(shared_link *l, const struct iovec *iov, int count, fault *err);

/* Reading without a copy. The other end can change the bytes while they are lent, so they must be
 * plain numbers. A borrow gives `len` or fails as a read does, and until it succeeds there is no
 * input. */
#define LENT_ALIGNMENT 64
size_t shared_link_held(const shared_link *l); /* how many bytes there seem to be */
bool shared_link_can_lend(const shared_link *l, size_t len);
ssize_t shared_link_borrow(shared_link *l, size_t len, uint8_t **data, fault *err);
void shared_link_give_back(shared_link *l, size_t len);

enum { SHARED_INPUT = 1, SHARED_ROOM = 2 };

/* Which of those that are wanted a read or a write would find. */
unsigned shared_link_ready(const shared_link *l, unsigned wanted);

/* Asks to be rung for any of those, or with 0 for none. Look once more before sleeping. */
void shared_link_await(shared_link *l, unsigned wanted);

/* Call it when the socket is readable. */
void shared_link_answer(shared_link *l);
