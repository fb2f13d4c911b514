/* Starting threads. Pure modules never include this. */
#pragma once

#include "base/fault.h"

#include <pthread.h>

/* The thread blocks every signal, since those belong to the program's own threads. */
gkv_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *arg), void *arg,
                        fault *err);

/* A condition whose deadlines are those of clock_now_us(). */
void cond_init_monotonic(pthread_cond_t *cond);
void cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, uint64_t deadline_us);
