/* Brings what the next frames will need into the cache. It changes nothing. */
#pragma once

#include "worker/link.h"

void answers_prefetch(const worker *w, const uint64_t *ids, size_t count);
void flows_prefetch(const worker_link *c); /* the next group that it will send */
