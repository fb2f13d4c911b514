/* trace=FILE: each request's queueing, sending and waiting, for chrome://tracing and Perfetto. */
#pragma once

#include "worker/request.h"

typedef struct tracer tracer;

/* In `path`, %r stands for the rank. Without one, several ranks put ".RANK" before the extension.
 */
gkv_status tracer_new(tracer **out, const char *path, int rank, int size, fault *err);
void tracer_free(tracer *t);

void tracer_add(tracer *t, const request *r, uint64_t now_us);
