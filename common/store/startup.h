/* What a daemon finds in its data directory when it starts. */
#pragma once

#include "shard/saving.h"
#include "store/store.h"

typedef gkv_status (*job_visitor)(void *arg, const stored_job *job, fault *err);

/* Sets aside, with an error in the log, a save so damaged that it names no job. */
gkv_status store_each_job(const store *s, const logger *log, job_visitor visit, void *arg,
                          fault *err);

/* A save is good for one start: after a later crash it would pass for the newest state. One that
 * is damaged is only renamed. */
gkv_status store_discard_save(const store *s, const char *job, bool damaged, fault *err);
