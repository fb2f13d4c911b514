/* Questions about keys and jobs. Each answer takes bounded time, so asking never stalls a run. */
#pragma once

#include "shard/job.h"

gkv_status handle_list(message *m, fault *err);
gkv_status handle_summarize(message *m, fault *err);
gkv_status handle_jobs(message *m, fault *err);
gkv_status handle_why(message *m, fault *err);
