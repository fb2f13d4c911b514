/* Saying whom a rank sums with and how it reaches the others, in the log and in `gradkv status`. */
#pragma once

#include "client/lib/client.h"

gkv_status describe_links(gkv *kv, fault *err);
