/* Listing a job's publications, and removing them. */
#pragma once

#include "client/lib/client.h"

/* With the name "", all of them. GKV_E_NOT_FOUND if no shard had anything to remove. */
gkv_status unpublish_everywhere(gkv *kv, const char *name, fault *err);
