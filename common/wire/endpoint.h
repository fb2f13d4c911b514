/* What a pure module offers the transport at its end of a connection, be that a socket, a pointer
 * within one process, or the simulator. */
#pragma once

#include "base/buffer.h"
#include "wire/frame.h"

typedef struct endpoint_ops {
    /* Where the payload of a checked header should go: a reference, or an empty slice to leave it
     * to the transport. May be NULL. Until receive(), nothing counts as having arrived. */
    slice (*destination)(void *self, const frame *f);

    /* Takes in a whole frame, and may take its payload and leave it empty. A failure ends the
     * connection, and the other end is told why. */
    gkv_status (*receive)(void *self, const frame *f, slice *payload, uint64_t now_us, fault *err);

    /* Gives the next frame to send, with a reference to its payload, or leaves `f->type` 0. */
    gkv_status (*next)(void *self, frame *f, slice *payload, uint64_t now_us, fault *err);

    /* The connection has ended. Called once, and last. */
    void (*closed)(void *self, const fault *why, uint64_t now_us);

    /* A hint that frames about these keys, at most PREFETCH_GROUP, come next. They have not been
     * checked. May be NULL. */
    void (*foresee)(void *self, const uint64_t *keys, size_t count);
} endpoint_ops;

typedef struct endpoint {
    const endpoint_ops *ops;
    void *self;
    const char *far_name; /* of the other end; may be NULL */
} endpoint;

/* What the way between two endpoints is like. Zeroed, it is a network. */
typedef struct link_traits {
    bool lends;   /* frames pass by pointer, within one thread */
    bool unpaced; /* it has no window, and its frames are whole pages */
    bool plain;   /* bytes cost less than zstd or a result's codec would */
} link_traits;

#define LINK_IN_PROCESS ((link_traits){true, true, true})

/* Whether a connection's other end is alive. Each end sends something several times per timeout,
 * and any byte proves life. */
typedef struct heartbeat {
    uint64_t timeout_us;
    uint64_t heard_us, spoke_us;
} heartbeat;

/* How often to look. */
static inline uint64_t heartbeat_period_us(const heartbeat *p)
{
    return min_u64(p->timeout_us / 8, 1000000);
}

static inline bool heartbeat_ping_due(const heartbeat *p, uint64_t now_us)
{
    return now_us - p->spoke_us >= heartbeat_period_us(p);
}

static inline bool heartbeat_silent(const heartbeat *p, uint64_t now_us)
{
    return now_us - p->heard_us > p->timeout_us;
}
