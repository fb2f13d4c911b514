/* Simulated files, which a power cut can take back as far as they were not synced. */
#pragma once

#include "tests/sim/os/kernel.h"

void disk_start(uint32_t latency_us);
void disk_finish(void); /* fails if a file is still open */

/* Beneath `path`, undoes some of the changes that have not been synced. */
void disk_lose_power(const char *path);

/* An operator's doing, which takes no time and lasts. What was at `to` is removed. */
void disk_remove(const char *path);
void disk_copy(const char *from, const char *to);

/* False if the descriptor is not a file's. */
bool disk_close(int fd);
