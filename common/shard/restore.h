/* Replacing a job's keys by a checkpoint's.
 *
 * LOAD reads all of the files, keeps none of the values, and reserves what the checkpoint needs
 * beyond the keys that it replaces. So a damaged file or a lack of room on one server costs no
 * server its data. INSTALL then frees those keys and reads the files again, so the two are never in
 * memory at once. If that fails, so does the run. */
#pragma once

#include "shard/job.h"

gkv_status handle_load(message *m, fault *err);
gkv_status handle_install(message *m, fault *err);

/* Forgets what has been checked, and what is being loaded. */
void restore_call_off(job *j);

/* Makes the reservation for what is to be loaded as large as that. */
gkv_status restore_reserve(job *j, uint64_t bytes, fault *err);

/* Gives the job the snapshot's parts, in the place of that reservation. */
gkv_status job_install(job *j, snapshot *c, fault *err);
