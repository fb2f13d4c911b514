/* A lane: a thread that runs one host, and the postbox by which the main thread reaches it.
 * These calls are the main thread's. */
#pragma once

#include "host/host.h"
#include "net/acceptor.h"

typedef struct lane lane;

/* What `config` points to must outlive the lane. It shares memory with its clients unless
 * `answer->ring_bytes` is 0. */
gkv_status lane_new(lane **out, const shard_config *config, const welcome *answer, fault *err);
gkv_status lane_start(lane *l, unsigned index, fault *err);

/* For use while the thread is not running. */
shard_host *lane_host(lane *l);

/* Fails its live runs with `why`, closes its connections and waits for the thread. False if its
 * disk has done nothing for DISK_PATIENCE_US, and may still use the store. */
bool lane_stop(lane *l, const char *why);
void lane_free(lane *l); /* stops it first */

/* Passes a client on, for the lane to welcome and serve. */
void lane_adopt(lane *l, arrival *client);

/* Runs `visit` on the lane's thread between two turns, and waits for it. Returns false, and will
 * not run it, if the lane does not get to it within a second. NULL only asks whether it would. */
bool lane_visit(lane *l, void (*visit)(void *arg, shard_host *h), void *arg);
