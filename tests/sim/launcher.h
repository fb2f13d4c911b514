#pragma once

#include "tests/sim/plan.h"
#include <stdbool.h>
#include <stdint.h>

/* Runs one seed. If a promise is broken, it says which and ends the process. */
void simulate_training(uint64_t seed, theme about);
