/* trace=FILE: each request's queueing, sending and waiting, for chrome://tracing and Perfetto. */
#pragma once

#include "worker/request.h"

typedef struct tracer tracer;

/* In `path`, %r stands for the rank. Without one, several ranks put ".RANK" before the extension.
 */
gkv_status tracer_new(tracer **out, const char *path, int rank, int size, fault *err);
void tracer_free(tracer *t);

void tracer_add(tracer *t, const request *r, uint64_t now_us);

/* Whom the rank sums with on its host, and how it reaches a server or another rank. */
void tracer_add_group(tracer *t, const int *ranks, int count);
void tracer_add_link(tracer *t, const char *to, const char *transport, const char *why);
