/* A data directory:
 *
 *     lock
 *     JOB/GENERATION/server-1-of-2.lane-1-of-4.gkv
 *     JOB/GENERATION/confirmed
 *     JOB/held                 the daemon has the job in memory
 *     JOB/saved/...            what the daemon held when it stopped
 *
 * JOB is a hint of the name and its hash. Every call blocks. Any threads may share a store. */
#pragma once

#include "shard/disk.h"

typedef struct store store;

/* Makes the directory if need be, and locks it against other processes. */
gkv_status store_open(store **out, const char *root, fault *err);
void store_close(store *s);

/* Whether this user could open it, were it not in use. Leaves nothing behind. */
gkv_status store_check(const char *root, fault *err);

int store_descriptor(const store *s); /* of the lock, for the child of a fork to close */

/* Does a request, and leaves the outcome in it. Reading the save fills in its seat's server. */
gkv_status store_run(const store *s, disk_request *e);
