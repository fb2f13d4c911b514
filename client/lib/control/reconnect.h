/* An observer that has lost a server connects again, at the start of its next call.
 *
 * That replaces its worker, and may change the number of shards, so it happens only while no other
 * call is in the library. A call therefore lives on one set of links from start to end, and nothing
 * that was sent on the old ones is sent again. */
#pragma once

#include "base/fault.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct reconnection {
    atomic_bool allowed;    /* from the end of gkv_open() until a gkv_abort() */
    _Atomic uint32_t count; /* of those that succeeded */

    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t changed;
    size_t calls;
    bool under_way;
    fault loss; /* that it is to mend; GKV_OK once it has */
} reconnection;

void reconnection_init(reconnection *r);
void reconnection_fini(reconnection *r);

/* For an observer that is still opening: leaves it with no links, so that it can connect anew. */
gkv_status discard_links(gkv *kv, fault *err);

typedef struct open_call {
    gkv *kv; /* NULL if it is not counted */
    struct open_call *outer;
} open_call;

void open_call_begin(open_call *c, gkv *kv);
void open_call_end(open_call *c);

/* Begins each public call that an observer can make to its servers, and lasts until that returns.
 * Takes any `kv`, even NULL. If it cannot reconnect, the call fails on its first request. */
#define STAY_CONNECTED(kv)                                                                         \
    open_call this_call __attribute__((cleanup(open_call_end)));                                   \
    open_call_begin(&this_call, kv)

/* Whether it is an observer that is cut off, and whose next call would connect again. */
bool reconnection_is_due(const gkv *kv);

/* As client_health(), for a caller that is in no such call. */
gkv_status reconnection_health(gkv *kv, fault *err);
