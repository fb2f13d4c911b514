/* A look inside the relays: what they do, for the census, and what their codecs still owe. */
#pragma once

#include "gradkv.h"

/* NULL if the rank has none for that key. */
const float *residual_of(gkv *kv, const char *name);
