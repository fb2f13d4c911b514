/* A worker's side of the protocol: turns requests into frames for its shards, and their answers
 * into results. Pure, and used by one thread at a time. */
#pragma once

#include "base/log.h"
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
    void *arg;
} worker_config;

worker *worker_new(const worker_config *config); /* NULL when out of memory */
void worker_free(worker *w);                     /* after it has failed */

typedef struct link_config {
    const char *label; /* "server node1:7411" */
    bool new_server;   /* otherwise it is the next lane of the last one */
    bool local;        /* the shard is in this process */

    /* Told when the endpoint has something new to send. It must not send from within the call. */
    void (*wake)(void *arg);
    void *wake_arg;

    uint32_t version; /* of the protocol, as both ends have agreed */
} link_config;

/* Gives the worker's end of a connection to the next shard. False when out of memory. */
bool worker_add_link(worker *w, const link_config *config, endpoint *out);

const layout *worker_layout(const worker *w);
pool *worker_pool(const worker *w);

/* Takes a place in a run, whose count of rounds starts now. */
void worker_enter(worker *w, uint64_t run, uint32_t rank, uint32_t size);

/* Takes the request over. Whatever becomes of it, it is reported and then released. */
void worker_submit(worker *w, request *r, uint64_t now_us);

/* Minds the stalls. Call it a few times per stall_warning. */
void worker_tick(worker *w, uint64_t now_us);

/* None of the waits has lasted through a time in which this process did not run. */
void worker_forgive(worker *w, uint64_t pause_us, uint64_t now_us);

/* Fails all requests, present and future. FLAG_EVERYONE also ends a run that survives losses. */
void worker_fail(worker *w, const fault *why, uint32_t flags);

const fault *worker_failure(const worker *w); /* NULL while it lives */

void worker_cancel_all(worker *w);      /* as gkv_cancel() */
bool worker_idle(const worker *w);      /* whether it holds no request */
bool worker_in_rounds(const worker *w); /* whether a push or collective is unfinished */

/* For checkpoints, while no push is under way. A restore rewinds, and then gets the residuals. */
void worker_put_residuals(const worker *w, writer *out);
void worker_rewind(worker *w);
gkv_status worker_get_residuals(worker *w, reader *r, fault *err);

/* The key will be looked up again when it is next used. */
void worker_forget_key(worker *w, uint64_t id);
