/* Going on from what a failure left behind. */
#pragma once

#include "client/lib/client.h"

/* Does what the job's condition calls for, on behalf of all ranks or of an observer that recovers
 * it. Updates the count of keys. */
gkv_status put_in_order(gkv *kv, condition *found, job_action action, fault *err);

/* Accepts the keys as they are, with a warning for those that were caught in mid-round. */
gkv_status mend_keys(gkv *kv, fault *err);
