/* Watching a job or one of its checkpoints, and what an observer does to a job as a whole. */
#pragma once

#include "client/lib/client.h"

gkv_status watch_job(gkv *kv, fault *err);
