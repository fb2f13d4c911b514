/* The life of one job: runs and tools come one after another, and some of them die. In between,
 * servers crash and lose their directories. All the while, watchers read. */
#pragma once

#include <stdint.h>

/* Runs one seed. If a promise is broken, it says which and ends the process. */
void simulate_life(uint64_t seed);
