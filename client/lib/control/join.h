/* Joining a run, and regrouping. */
#pragma once

#include "client/lib/client.h"

gkv_status join_run(gkv *kv, fault *err);

/* Enters on every shard: as a rank, or with a zeroed place as an observer. */
gkv_status enter_job(gkv *kv, const admission *place, condition *found, fault *err);
