/* What observers do to a job as a whole. */
#pragma once

#include "shard/job.h"

gkv_status handle_establish(message *m, fault *err);
gkv_status handle_drop(message *m, fault *err);
gkv_status handle_evict(message *m, fault *err);
