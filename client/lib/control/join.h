/* Joining a run, regrouping, and watching a job. */
#pragma once

#include "client/lib/client.h"

gkv_status join_run(gkv *kv, fault *err);
gkv_status watch_job(gkv *kv, fault *err);
