/* What the calls that read a whole table begin with. */
#pragma once

#include "client/lib/keys.h"

/* Waits behind the caller's earlier operations on it, and fails as a pull would. */
gkv_status await_table(gkv *kv, const char *table);

gkv_status look_up_table(gkv *kv, const char *table, part_info *info, fault *err);
