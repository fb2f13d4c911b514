/* Allreduce mode: every rank has a shard, and a link to each of the others. */
#pragma once

#include "client/lib/client.h"

/* Links to rank 0, and listens at `own`. */
gkv_status connect_root(gkv *kv, address_text *own, fault *err);

/* Links to the others, whose addresses the admission has. */
gkv_status connect_ranks(gkv *kv, reader *addresses, fault *err);

/* With the loop held. */
void stop_accepting_when_full(gkv *kv);
bool serves_live_run(gkv *kv);
