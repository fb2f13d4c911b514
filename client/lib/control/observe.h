/* Watching a job or one of its checkpoints, and what an observer does to a job as a whole. */
#pragma once

#include "client/lib/client.h"

gkv_status watch_job(gkv *kv, fault *err);

/* The same job or checkpoint, with a worker that has no links yet. */
gkv_status watch_job_again(gkv *kv, fault *err);

/* If an observer's job did not exist when it last looked, asks which one it is now. */
gkv_status learn_job(gkv *kv, fault *err);

/* Asks whether the job's condition lets it be read, since another may have put it in order. */
gkv_status check_readable(gkv *kv, fault *err);
