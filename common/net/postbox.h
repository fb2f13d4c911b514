/* How other threads hand things to the one that runs an event loop. */
#pragma once

#include "base/fault.h"
#include "base/list.h"

#include <pthread.h>

struct event;
struct event_base;

typedef struct postbox {
    void (*on_mail)(void *arg); /* on the loop's thread, some time after a post */
    void *arg;
    int doorbell;
    struct event *on_doorbell;
    pthread_mutex_t lock;
    list items;
} postbox;

gkv_status postbox_init(postbox *m, struct event_base *base, void (*on_mail)(void *arg), void *arg,
                        fault *err);
void postbox_fini(postbox *m); /* also after a failure, or zeroed */

/* Any thread. With no item it only rings. */
void postbox_post(postbox *m, list *item);

list *postbox_take(postbox *m); /* NULL when it is empty */

bool postbox_is_empty(postbox *m);

/* Leaves the loop, for good. Threads that cannot be waited for may still post. */
void postbox_abandon(postbox *m);
