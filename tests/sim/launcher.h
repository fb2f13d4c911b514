#pragma once

#include <stdint.h>

/* What a plan is sure to have the ranks, servers and options for. */
typedef enum theme { THEME_ANY, THEME_RELAYS, THEME_REPLICAS } theme;

/* Runs one seed. If a promise is broken, it says which and ends the process. */
void simulate_training(uint64_t seed, theme about);
