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
