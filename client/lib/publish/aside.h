/* An aside: a connection of one publisher's or follower's own, as an observer of the job. Its loss
 * or interruption means nothing to its parent, and it can be opened again. */
#pragma once

#include "client/lib/calls.h"
#include "wire/pages.h"

typedef struct aside {
    gkv *parent;
    gkv *kv;                          /* NULL while it is closed */
    char name[GKV_MAX_KEY_BYTES + 1]; /* of the publication */
    uint64_t counted_in_bytes, counted_out_bytes;

    /* Of one that the parent keeps. */
    list link;
    void (*free_owner)(struct aside *a);
} aside;

/* Fails unless `parent` has servers and a job, and the name is one. The aside is closed. */
gkv_status aside_init(aside *a, gkv *parent, const char *name, fault *err);
void aside_fini(aside *a);

/* Has the parent free its owner when it closes. The caller holds `parent->asides.lock`. */
void aside_register(aside *a, void (*free_owner)(aside *a));

/* Makes one try, unless it is open and well. A server that does not answer has until the deadline.
 */
gkv_status aside_open(aside *a, uint64_t deadline_us, fault *err);
void aside_close(aside *a);

/* Before another try. Fails only if it is interrupted. */
gkv_status aside_pause(const aside *a, uint64_t deadline_us, fault *err);

void aside_count_bytes(aside *a); /* as its parent's */

uint32_t home_shard(const gkv *kv, const char *name); /* of that publication */

static inline uint32_t aside_home(const aside *a)
{
    return home_shard(a->kv, a->name);
}

/* `held` is what a follower has, and is NULL for a publisher. */
gkv_status look_new(const aside *a, audience to, unsigned how, const edition_info *held,
                    gkv_request **out, fault *err);

void asides_free(gkv *parent);
void asides_close_descriptors(gkv *parent); /* in the child of a fork */
