/* A gather: each rank's values are put in their place, and a page is sent on once it is full. */
#pragma once

#include "shard/round.h"

gkv_status gather_take(open_round *r, contribution *s, message *m, fault *err);
gkv_status gather_close(open_round *r, fault *err);
