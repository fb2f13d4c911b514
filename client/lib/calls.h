/* Calls: one frame to each of some shards, and their replies. */
#pragma once

#include "client/lib/requests.h"

typedef struct audience {
    uint32_t first, count;
    bool of_servers; /* these count servers, whose first lanes are called, and not shards */
} audience;

static inline audience every_shard(const gkv *kv)
{
    return (audience){0, shard_count(kv)};
}

/* Those of hybrid mode, which hold no key. */
static inline audience rank_shards(const gkv *kv)
{
    return (audience){shard_count(kv), kv->settings.mode == MODE_HYBRID ? (uint32_t)kv->size : 0};
}

static inline audience every_server(const gkv *kv)
{
    return (audience){0, slot_count(kv), true};
}

/* Makes the request, whose operations the caller may still alter. Finishes `body`, if any. */
gkv_status calls_new(gkv *kv, audience to, frame f, writer *body, gkv_request **out, fault *err);

/* Executes it. On success `*replies` gets it, and otherwise, or with NULL, it is freed. */
gkv_status calls_execute(gkv_request *r, gkv_request **replies, fault *err);

/* Both in one. */
gkv_status call_all(gkv *kv, audience to, frame f, writer *body, gkv_request **replies, fault *err);

/* The same for one shard. The caller finishes `reply`, which may be NULL. */
gkv_status call_shard(gkv *kv, uint32_t index, frame f, writer *body, writer *reply, fault *err);

/* Calls every shard, one after another from `first` on, and finishes `body`, if any. It is
 * GKV_E_NOT_FOUND only if all say so: some may have been quicker, or have lost the job. */
gkv_status call_in_turn(gkv *kv, uint32_t first, frame f, writer *body, fault *err);

static inline reader reply_of(const gkv_request *r, size_t index)
{
    const writer *body = &r->core.ops[index].call.body;
    return reader_of(body->data, body->len);
}
