/* A thread that runs one shard's requests to the disk, so that its event loop never waits for it.
 */
#pragma once

#include "store/store.h"

struct event_base;

typedef struct disk_thread disk_thread;

/* The store must outlive it. */
gkv_status disk_thread_new(disk_thread **out, struct event_base *base, const store *s, fault *err);

/* Finishes the requests that it has been given, and hands them back. */
void disk_thread_free(disk_thread *c);

disk disk_thread_disk(disk_thread *c);
