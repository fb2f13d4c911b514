/* Taking checkpoints. */
#pragma once

#include "client/lib/client.h"

/* Waits for the one that is being written, if any. */
gkv_status await_checkpoint(gkv *kv, fault *err);
