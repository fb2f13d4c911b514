/* Leaving a run, or a job that was only watched. */
#pragma once

#include "client/lib/client.h"

gkv_status leave_run(gkv *kv, fault *err);
