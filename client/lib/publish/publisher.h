/* What the rest of the library needs of gkv_publish(). */
#pragma once

#include "client/lib/client.h"

/* Waits for the collective versions that are under way in the background. */
gkv_status await_collective_versions(gkv *kv, fault *err);
