/* Allreduce and hybrid mode: every rank has a shard, and a link to each of the others. */
#pragma once

#include "client/lib/client.h"

/* Links to rank 0 if there is a root, and listens at `own`: on the address that reaches the root,
 * or else the servers. */
gkv_status connect_root(gkv *kv, address toward_server, address_text *own, fault *err);

/* Links to the others, whose addresses the admission has. */
gkv_status connect_ranks(gkv *kv, uint32_t own_rank, reader addresses, fault *err);

/* With the loop held. */
void stop_accepting_when_full(gkv *kv);
bool serves_live_run(gkv *kv);
