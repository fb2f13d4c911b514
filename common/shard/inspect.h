/* Questions about keys and jobs. Each answer takes bounded time, so asking never stalls a run. */
#pragma once

#include "math/summary.h"
#include "shard/job.h"

gkv_status handle_list(message *m, fault *err);
gkv_status handle_summarize(message *m, fault *err);
gkv_status handle_jobs(message *m, fault *err);
gkv_status handle_why(message *m, fault *err);

/* The answer to a SUMMARIZE, in the making. */
typedef struct tally {
    gkv_dtype dtype;
    bool wants_bins;
    double min, max;
    summary summary;
    uint64_t bins[GKV_HISTOGRAM_BINS];
} tally;

void tally_values(void *arg, const void *values, size_t len);
void tally_send(const tally *t, peer *to, const frame *asked);
