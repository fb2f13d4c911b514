/* What stands in for etcd: one job's map, in a process that links can be cut to. */
#pragma once

#include "schema/slot_map.h"
#include "server/cluster/registry.h"
#include "tests/sim/os/kernel.h"

extern process register_process;

void register_start(uint32_t latency_us);
void register_finish(void);

/* For the calling process, whichever that is. */
registry register_client(void);

/* An operator's, which take no time. The first is false if there is no map. */
bool register_peek(slot_map *out);
void register_put(slot_map *m);
