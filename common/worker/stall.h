/* The watch that a worker keeps on answers that do not come. */
#pragma once

#include "worker/state.h"

/* The `call` of the question whom an operation waits for. */
#define WHY_CALL UINT32_MAX

void stalls_tick(worker *w);
void stall_explained(worker *w, const char *text);
