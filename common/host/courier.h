/* A thread that runs one shard's errands to the disk, so that its event loop never waits for it. */
#pragma once

#include "store/store.h"

struct event_base;

typedef struct courier courier;

/* The store must outlive it. */
gkv_status courier_new(courier **out, struct event_base *base, const store *s, fault *err);

/* Finishes the errands that it has been given, and hands them back. */
void courier_free(courier *c);

archive courier_archive(courier *c);
