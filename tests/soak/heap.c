/* For LD_PRELOAD: appends the bytes that the process has allocated to the file $HEAP_LOG, four
 * times a second. */
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void *keep_log(void *log)
{
    for (;;) {
        struct mallinfo2 heap = mallinfo2();
        fprintf(log, "%zu\n", heap.uordblks + heap.hblkhd);
        fflush(log);
        usleep(250000);
    }
    return NULL;
}

__attribute__((constructor)) static void start(void)
{
    const char *path = getenv("HEAP_LOG");
    FILE *log = path ? fopen(path, "we") : NULL;
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* signals are for the program's own threads */
    if (!log || pthread_create(&thread, NULL, keep_log, log) != 0)
        abort();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}
