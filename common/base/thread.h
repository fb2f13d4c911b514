/* Starting threads. Pure modules never include this. */
#pragma once

#include "base/fault.h"

#include <pthread.h>

/* The thread blocks every signal, since those belong to the program's own threads. */
gkv_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *arg), void *arg,
                        fault *err);
