/* Gathering: the ranks first tell each other what they have, and then put it end to end. */
#pragma once

#include "client/lib/requests.h"

/* Gives every rank's `entry` to all, in rank order. Its size is a power of two, up to 4,096. That
 * of a rank that drains or has been lost is zeros. */
gkv_status gather_entries(gkv *kv, const char *name, const void *own, size_t entry_bytes, void *all,
                          fault *err);
