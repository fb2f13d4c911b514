/* Making use of which ranks share a host: relays, and where collectives go. */
#pragma once

#include "client/lib/client.h"

/* All ranks call it, as the last of their opening. `machines` has each rank's. */
gkv_status arrange_hosts(gkv *kv, reader machines, bool checkpoints, fault *err);

/* Once this rank's own requests are over: waits until it owes the others nothing as a relay. */
gkv_status leave_hosts(gkv *kv, fault *err);
