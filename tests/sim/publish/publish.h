/* One publication: publishers race and die, servers crash and fill up, and followers that come
 * late, freeze or take slices must only ever hold a whole version. */
#pragma once

#include <stdint.h>

/* Runs one seed. If a promise is broken, it says which and ends the process. */
void simulate_publication(uint64_t seed);
