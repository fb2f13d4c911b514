/* A worker's side of the protocol: turns requests into frames for its shards, and their answers
 * into results. Pure, and used by one thread at a time. */
#pragma once

#include "base/log.h"
#include "schema/topology.h"
#include "wire/endpoint.h"
#include "worker/request.h"

typedef struct worker worker;

typedef struct worker_config {
    const kernels *kernels;
    const logger *log;
    uint64_t stall_warning_us, stall_timeout_us;
    int64_t priority; /* of keys that this worker has not declared */
    bool observer, deterministic, survives_loss;
    bool pins;     /* large reads pin an instant first */
    bool ring;     /* algorithm=ring */
    uint64_t seed; /* unlike any other worker's */

    /* The worker has failed, and its connections must now be closed with this farewell: that is
     * what gives the borrowed tensors back. May be called from within any call into the worker. */
    void (*failed)(void *arg, const fault *why, uint32_t flags);
    /* The link to a sibling is no longer needed, and its connection is to be closed in silence. */
    void (*parted)(void *arg, uint32_t link);
    /* A call into the worker is taking long. This must not make another. May be NULL. */
    void (*toiling)(void *arg);
    void *arg;
} worker_config;

worker *worker_new(const worker_config *config); /* NULL when out of memory */
void worker_free(worker *w);                     /* after it has failed */

/* What is at the other end. Links are added in this order. */
typedef enum link_role {
    TO_NEXT_LANE, /* of the last slot */
    TO_SLOT,      /* its first lane; in allreduce mode, a rank's shard */
    TO_RANK,      /* in hybrid mode, a rank's shard, which holds no key */
    TO_SIBLING,   /* a rank of this one's group, or this one itself */
} link_role;

typedef struct link_config {
    const char *label; /* "server node1:7411" */
    link_role role;
    link_traits traits;

    /* Told when the endpoint has something new to send. It must not send from within the call. */
    void (*wake)(void *arg);
    void *wake_arg;

    uint32_t rank;    /* for TO_RANK and TO_SIBLING */
    uint64_t machine; /* of a shard */
    bool within_host;
    bool is_mapped; /* to a slot that can move */
} link_config;

/* Gives the worker's end of its next connection. False when out of memory. */
bool worker_add_link(worker *w, const link_config *config, endpoint *out);

uint32_t worker_link_count(const worker *w);
const layout *worker_layout(const worker *w);
pool *worker_pool(const worker *w);

/* Takes a place in a run, whose count of rounds starts now. */
void worker_enter(worker *w, uint64_t run, uint32_t rank, uint32_t size);

/* From now on collectives may use the ranks' shards. If there are `portions`, which it takes and
 * frees, they are cut so. Every rank must call it between the same two collectives. */
void worker_spread(worker *w, portion *portions, uint32_t count, bool checkpoints);

/* The same for rounds going by relays. Takes `hosts`. False when out of memory. */
bool worker_use_relays(worker *w, topology *hosts, uint64_t machine, bool sums_first);

/* Takes a frame that another rank has sent to this one's shard, for its relay. */
gkv_status worker_take_for_relay(worker *w, uint32_t rank, const frame *f, slice payload,
                                 uint64_t now_us, fault *err);

/* To leave, an idle worker waits until it owes nothing as a relay, says goodbye to its siblings,
 * and waits until they have let go. */
bool worker_relay_idle(const worker *w);
void worker_say_goodbye(worker *w);
bool worker_has_parted(const worker *w);

/* Takes the request over. Whatever becomes of it, it is reported and then released. */
void worker_submit(worker *w, request *r, uint64_t now_us);

/* Minds the stalls. Call it a few times per stall_warning. */
void worker_tick(worker *w, uint64_t now_us);

/* None of the waits has lasted through a time in which this process did not run. */
void worker_forgive(worker *w, uint64_t pause_us, uint64_t now_us);

/* Fails all requests, present and future. FLAG_EVERYONE also ends a run that survives losses. */
void worker_fail(worker *w, const fault *why, uint32_t flags);

const fault *worker_failure(const worker *w);             /* NULL while it lives */
void worker_restate_failure(worker *w, const fault *why); /* for future requests */

void worker_cancel_all(worker *w);      /* as gkv_cancel() */
bool worker_idle(const worker *w);      /* whether it holds no request */
bool worker_in_rounds(const worker *w); /* whether a push or collective is unfinished */

/* For checkpoints, while no push is under way. A restore rewinds, and then gets the residuals. */
void worker_put_residuals(const worker *w, writer *out);
void worker_rewind(worker *w);
gkv_status worker_get_residuals(worker *w, reader *r, fault *err);

/* The key will be looked up again when it is next used. */
void worker_forget_key(worker *w, uint64_t id);
