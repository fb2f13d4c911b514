/* The threads that do one shard's requests to the disk, so that its event loop never waits for it.
 * There is one for each queue that has work, so that no job or reader waits for another, and all
 * but one end when they have none. */
#pragma once

#include "store/store.h"

struct event_base;

typedef struct disk_threads disk_threads;

typedef void disk_done_fn(void *arg, disk_request *e);

/* The store must outlive it. `done` gets each request back, on the loop. */
gkv_status disk_threads_new(disk_threads **out, struct event_base *base, const store *s,
                            disk_done_fn *done, void *done_arg, fault *err);

/* Finishes the requests that it has been given, and hands them back. False if the disk has done
 * nothing for `patience_us`: then they, their shard and the store must never be freed. */
bool disk_threads_free(disk_threads *d, uint64_t patience_us);

disk disk_threads_disk(disk_threads *d);
