/* The frames that take, list and remove checkpoints. */
#pragma once

#include "shard/job.h"

gkv_status handle_cut(message *m, fault *err);
gkv_status handle_await(message *m, fault *err);
gkv_status handle_catalog(message *m, fault *err);
gkv_status handle_verify(message *m, fault *err);
gkv_status handle_prune(message *m, fault *err);

gkv_status job_erase_checkpoints(message *m, fault *err); /* answers when that is done */
gkv_status job_mark_held(message *m, fault *err);         /* likewise */
void job_drop_state_keys(job *j);
snapshot *job_snapshot(const job *j); /* NULL when out of memory */
void job_release_written(job *j); /* so that updates need not copy what is already on the disk */

void job_forget_checkpoints(job *j); /* of a job that is dropped or replaced */
checkpoint_record job_checkpoint_record(const job *j);
