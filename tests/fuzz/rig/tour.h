/* A tour of the public calls, by a rank that is alone in its run and so needs no socket. It reaches
 * the parts of client/lib that read replies, which a rig leaves out. */
#pragma once

#include "gradkv.h"

gkv_status tour_open(gkv **kv, const char *directory);

/* Stops at the first failure. With `trusting`, what the calls return must be right. */
gkv_status tour_take(gkv *kv, bool trusting);
