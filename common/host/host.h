/* A shard on an event loop: its connections, buffers and timer. A daemon has one per lane, and a
 * rank in allreduce mode has one. A host is used only by the thread that runs its loop. */
#pragma once

#include "net/loop.h"
#include "net/stream.h"
#include "shard/shard.h"
#include "wire/hello.h"

/* How long a daemon that stops waits for a disk that does nothing. */
#define DISK_PATIENCE_US 60000000

struct store;

typedef struct shard_host shard_host;

/* NULL when out of memory. What `config` points to must outlive the host. */
shard_host *host_new(struct event_base *base, const shard_config *config);

/* Lets its jobs keep checkpoints. The store must outlive the host. */
gkv_status host_use_store(shard_host *h, const struct store *s, fault *err);

/* Fails the live runs with `why`, tries once to tell their ranks, and closes every connection. Then
 * waits for the disk, unless that does nothing for `patience_us`: if so it returns false, and the
 * store must never be closed. */
bool host_stop(shard_host *h, const char *why, uint64_t patience_us);
bool host_free(shard_host *h, const char *why, uint64_t patience_us); /* stops it first */

/* Serves a client that has been welcomed. Takes the stream over, even on failure. */
gkv_status host_adopt(shard_host *h, stream s, const hello *greeting, const grant *rights,
                      const char *address, fault *err);

/* Runs the loop once, blocking until something happens. */
void host_turn(shard_host *h);

shard *host_shard(shard_host *h);
loop *host_loop(shard_host *h); /* for a worker in the same thread to share */

typedef struct host_stats {
    uint64_t connections;
    uint64_t bytes_in, bytes_out;
    uint64_t buffer_bytes;    /* allocated, whether in use or pooled */
    uint64_t protocol_errors; /* connections closed for a bad frame */
    uint64_t timeouts;        /* and for silence */
} host_stats;

host_stats host_get_stats(const shard_host *h);
