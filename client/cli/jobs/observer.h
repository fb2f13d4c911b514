/* A command's view of the servers. What these calls give out, the invocation owns. */
#pragma once

#include "client/cli/command.h"

/* Connects as an observer, with the command line's options. `job` and `servers`, unless NULL, beat
 * those. The caller closes `*kv`. */
gkv_status observer_connect(const invocation *call, const char *job, const char *servers, gkv **kv,
                            fault *err);

/* Those options, for the calls that take no connection. */
const char *observer_options(invocation *call, const char *job);

gkv *observer_own(invocation *call, gkv *kv); /* has the invocation close it */

/* Whether a failure to connect, or of a call, may pass when a server comes back. */
bool observer_is_cut_off(gkv_status status);

/* False too if the servers cannot be reached, which the default ones get 0.1 s for. */
bool observer_finds_job(const invocation *call, const char *job, const char *servers);

/* For a command that needs no job. */
gkv_status observe_servers(invocation *call, gkv **kv, fault *err);

/* For one that does: the job that is named, or else the only one. It need not exist yet. */
gkv_status observe_job(invocation *call, gkv **kv, fault *err);
gkv_status observe_named_job(invocation *call, const char *job, const char *servers, gkv **kv,
                             fault *err);

/* Fails, and says what to do, if the connection has no job. */
gkv_status observer_check_job(const invocation *call, gkv *kv, const char *servers, fault *err);

/* As observe_named_job(), for one of the job's checkpoints or, with "", the job itself, whatever -o
 * says. */
gkv_status observe_checkpoint(invocation *call, const char *job, const char *id, gkv **kv,
                              fault *err);

/* What --job or GRADKV_JOB says, or NULL. Likewise the checkpoint, and the servers, which have a
 * default. */
const char *observer_named_job(const invocation *call);
const char *observer_named_checkpoint(const invocation *call);
const char *observer_servers(const invocation *call);

/* Describes the observer's job. If there is no such job, the message lists those that there are. */
gkv_status observer_describe_job(invocation *call, gkv *kv, const gkv_job_info **job, fault *err);
gkv_status observer_list_jobs(invocation *call, gkv *kv, const gkv_list **jobs, fault *err);

/* Warns if the observer's job has other servers than those given. Its totals are then too small,
 * and to drop it is to drop a part. */
void observer_note_wrong_servers(gkv *kv);

bool job_is(const gkv_job_info *job, const char *state);

/* A job that has only publications, or a map, is listed, but the calls for keys find no job. */
bool job_is_keyless(const gkv_job_info *job);

/* These come before a question, so that nobody is asked about a change that will be refused. */
gkv_status job_check_idle(const gkv_job_info *job, fault *err);
gkv_status job_check_live(const gkv_job_info *job, fault *err);
