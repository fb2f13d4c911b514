/* Asking the slots what they know of the job, and telling them what was found. */
#pragma once

#include "client/lib/calls.h"

/* Makes the job's condition from the replies of every shard. Nothing counts as witnessed beyond
 * `most_witnessed`. */
gkv_status condition_from(const gkv_request *replies, uint64_t most_witnessed, condition *out,
                          fault *err);

/* Whether it could also come of asking the slots, one after another, while the job was changed. */
static inline bool needs_second_look(const condition *c)
{
    return c->kind == JOB_STALE || c->kind == JOB_PARTLY_LOST;
}

/* Asks every shard, twice if need be. */
gkv_status ask_condition(gkv *kv, const char *job, condition *out, fault *err);

/* As condition_explain() and condition_check(), in this connection's words. */
gkv_status explain_condition_of(const gkv *kv, const char *job, const condition *c,
                                job_action action, fault *err);
gkv_status explain_condition(const gkv *kv, const condition *c, job_action action, fault *err);
gkv_status check_condition(const gkv *kv, const condition *c, job_action action, fault *err);

/* Makes the calls that confirm this on every shard; and the same, executed. */
gkv_status confirmation_new(gkv *kv, confirmation c, gkv_request **out, fault *err);
gkv_status confirm_everywhere(gkv *kv, confirmation c, fault *err);
