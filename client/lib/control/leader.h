/* What one rank does for all. */
#pragma once

#include "client/lib/calls.h"

/* Does the work, and fills `news` for the others. */
typedef gkv_status (*leader_task)(gkv *kv, void *arg, uint64_t *news, fault *err);

#define MOST_NEWS 4

/* All ranks call this, and the lowest one that lives to the end of the task does it. All get its
 * outcome and its news.  */
gkv_status lead(gkv *kv, leader_task work, void *arg, uint64_t news[MOST_NEWS], fault *err);

/* One turn of that: tells every rank how `leader` fared. GKV_E_LOST if it is gone. */
gkv_status share_verdict(gkv *kv, int leader, gkv_status status, uint64_t news[MOST_NEWS],
                         fault *err);

/* Whether the run has outlived a rank that a task needed, so that the others can start it again. */
static inline bool needs_another_try(const gkv *kv, gkv_status status)
{
    return status == GKV_E_LOST && !kv->failed;
}

/* Afterwards no rank has anything under way, and the shards have all that any has sent. `words`,
 * with room for every rank, gets each one's `word`, or -1 if it drains or has been lost. */
gkv_status come_to_rest(gkv *kv, int32_t word, int32_t *words, fault *err);
