/* Joins two endpoints on one loop, with no socket: frames pass by pointer. */
#pragma once

#include "net/loop.h"
#include "wire/endpoint.h"

typedef struct local_link {
    loop *loop;
    task pump;
    endpoint ends[2]; /* for the owner to fill in; their ops are NULL once it is closed */
} local_link;

void local_link_init(local_link *s, loop *l);

/* Either endpoint's `wake`, whose `arg` is the link. */
void local_link_wake(void *arg);

/* As conn_close(), from the side of ends[0]. Harmless if it is closed. */
void local_link_close(local_link *s, const fault *why, uint32_t flags);
