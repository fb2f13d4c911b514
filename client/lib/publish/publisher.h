/* What the rest of the library needs of gkv_publish(). */
#pragma once

#include "client/lib/client.h"

/* Whether a collective version is under way in the background, and waiting until none is. */
bool has_collective_version(gkv *kv);
gkv_status await_collective_versions(gkv *kv, fault *err);
