#include "base/thread.h"

#include <errno.h>
#include <signal.h>

gkv_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *arg), void *arg,
                        fault *err)
{
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int failure = pthread_create(thread, NULL, run, arg);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    errno = failure;
    if (failure)
        return fault_errno(err, "cannot start a thread");
    pthread_setname_np(*thread, name);
    return GKV_OK;
}

void cond_init_monotonic(pthread_cond_t *cond)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &monotonic);
    pthread_condattr_destroy(&monotonic);
}

void cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, uint64_t deadline_us)
{
    struct timespec at = {(time_t)(deadline_us / 1000000), (long)(deadline_us % 1000000 * 1000)};
    pthread_cond_timedwait(cond, lock, &at);
}
