/* Going on from what a failure left behind. */
#pragma once

#include "client/lib/client.h"

/* Puts right what the last run left, on behalf of all ranks. `lost` is why the shards do not have
 * the same job, or NULL. Updates the count of keys. */
gkv_status recover(gkv *kv, job_state *found, const fault *lost, fault *err);
gkv_status mend_keys(gkv *kv, fault *err);
gkv_status view_checkpoint(gkv *kv, fault *err);
