/* The watch that a worker keeps on answers that do not come. */
#pragma once

#include "worker/state.h"

/* The `call` of the question whom an operation waits for. */
#define WHY_CALL UINT32_MAX

void stalls_tick(worker *w);

/* A shard has said whom the oldest operation waits for, or "", and for how long its disk has done
 * nothing that the job may be waiting for, or UINT64_MAX. */
void stall_explained(worker *w, const char *label, const char *text, uint64_t disk_idle_us);
