/* The frames that write a publication. */
#pragma once

#include "shard/job.h"

gkv_status handle_draft(message *m, fault *err);
gkv_status handle_stage(message *m, fault *err);
gkv_status handle_seal(message *m, fault *err);
gkv_status handle_promote(message *m, fault *err);
gkv_status handle_unpublish(message *m, fault *err);
