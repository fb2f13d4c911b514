/* A lane: a thread that runs one host, and the mailbox by which the main thread reaches it.
 * These calls are the main thread's. */
#pragma once

#include "host/host.h"
#include "net/acceptor.h"

typedef struct lane lane;

/* What `config` points to must outlive the lane. */
gkv_status lane_start(lane **out, unsigned index, const shard_config *config, const welcome *answer,
                      fault *err);

/* Fails its live runs with `why`, closes its connections and waits for the thread. */
void lane_free(lane *l, const char *why);

/* Passes a client on, for the lane to welcome and serve. */
void lane_adopt(lane *l, arrival *client);

/* Runs `visit` on the lane's thread between two turns, and waits for it. Returns false, and will
 * not run it, if the lane does not get to it within a second. NULL only asks whether it would. */
bool lane_visit(lane *l, void (*visit)(void *arg, host *h), void *arg);
