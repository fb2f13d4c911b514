/* The system calls under a stream. Results are as in stream.h. */
#pragma once

#include "net/stream.h"

struct addrinfo;

/* Sets the options of every connection, once it is made. */
void socket_tune(stream *s);

ssize_t socket_read(int fd, const struct iovec *iov, int count, fault *err);
ssize_t socket_write(int fd, const struct iovec *iov, int count, fault *err);

/* A non-blocking listener on the first of `candidates` that this host has, or -1 and errno. */
int socket_open_listener(const struct addrinfo *candidates);
