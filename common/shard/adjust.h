/* Changing a key's hyperparameters and counts. */
#pragma once

#include "shard/job.h"

gkv_status handle_configure(message *m, fault *err);
gkv_status handle_mend(message *m, fault *err);
