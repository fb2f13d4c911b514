/* Publications and their followers, copied out of their home lanes for /metrics. */
#pragma once

#include "base/list.h"
#include "shard/shard.h"

typedef struct follower_sample {
    list link;
    char *name, *address;
    uint64_t versions_behind;
} follower_sample;

typedef struct publication_sample {
    list link;
    char *job, *name;
    edition_info newest;
    list followers;
} publication_sample;

/* Appends a sample to `all` for each whose home is the shard. False when out of memory. */
bool publication_samples_add(list *all, const shard *s);
void publication_samples_fini(list *all);
