/* Brings what the next frames will need into the cache. It changes nothing. */
#pragma once

#include "shard/job.h"

void parts_prefetch(const job *j, const uint64_t *ids, size_t count);
