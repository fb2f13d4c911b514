/* The series of publications and their followers, which only a publication's home lane knows. */
#pragma once

#include "shard/shard.h"

#include <stdio.h>

#define PUBLICATION_FAMILIES 4

/* Starts zeroed. */
typedef struct publication_metrics {
    writer lines[PUBLICATION_FAMILIES];
} publication_metrics;

bool publication_metrics_add(publication_metrics *m, const shard *s); /* false when out of memory */
void publication_metrics_write(const publication_metrics *m, FILE *out);
void publication_metrics_fini(publication_metrics *m);
