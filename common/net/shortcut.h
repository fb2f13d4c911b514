/* Joins two endpoints on one loop, with no socket: frames pass by pointer. */
#pragma once

#include "net/loop.h"
#include "wire/endpoint.h"

typedef struct shortcut {
    loop *loop;
    task pump;
    endpoint ends[2]; /* for the owner to fill in; their ops are NULL once it is closed */
} shortcut;

void shortcut_init(shortcut *s, loop *l);

/* Either endpoint's `wake`, whose `arg` is the shortcut. */
void shortcut_wake(void *arg);

/* As conn_close(), from the side of ends[0]. Harmless if it is closed. */
void shortcut_close(shortcut *s, const fault *why, uint32_t flags);
