/* The C library's threads, clocks and names, on the simulated kernel. */
#include "tests/sim/os/kernel.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#define CALENDAR_ORIGIN_S 1700000000

STAND_IN(int, clock_gettime, clockid_t clock, struct timespec *now)
{
    *now =
        (struct timespec){(time_t)(sim_now_us / SECOND_US), (long)(sim_now_us % SECOND_US * 1000)};
    if (clock == CLOCK_REALTIME)
        now->tv_sec += CALENDAR_ORIGIN_S + process_self()->calendar_skew_s;
    return 0;
}

STAND_IN(pid_t, getpid, void)
{
    return 1;
}

STAND_IN(int, getentropy, uint8_t *out, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        out[i] = (uint8_t)below(&sim_dice, 256);
    return 0;
}

STAND_IN(int, gethostname, char *name, size_t name_bytes)
{
    snprintf(name, name_bytes, "%s", process_self()->name);
    return 0;
}

STAND_IN(int, pthread_create, fiber **out, const void *how, void *(*body)(void *), void *arg)
{
    (void)how;
    *out = fiber_start(process_self(), body, arg);
    return 0;
}

STAND_IN(fiber *, pthread_self, void)
{
    return fiber_self();
}

STAND_IN(int, pthread_join, fiber *thread, void **result)
{
    (void)result;
    fiber_join(thread);
    return 0;
}

STAND_IN(int, pthread_setname_np, fiber *thread, const char *name)
{
    (void)thread, (void)name;
    return 0;
}

STAND_IN(int, pthread_sigmask, int how, const sigset_t *mask, sigset_t *previous)
{
    (void)how, (void)mask, (void)previous;
    return 0;
}

STAND_IN(int, sched_yield, void)
{
    fiber_sleep(below(&sim_dice, 100));
    return 0;
}

/* A mutex's first byte, which starts as 0, says whether it is held. Threads are preempted here. */
STAND_IN(int, pthread_mutex_lock, uint8_t *held)
{
    if (one_in(&sim_dice, 32))
        fiber_sleep(any_scale(&sim_dice, 1, 200));
    while (*held)
        fiber_sleep(10);
    *held = true;
    return 0;
}

STAND_IN(int, pthread_mutex_unlock, uint8_t *held)
{
    REQUIRE(*held, "a mutex is unlocked twice");
    *held = false;
    return 0;
}

static int await_signal(const pthread_cond_t *cond, uint8_t *held, uint64_t until_us)
{
    stand_in_pthread_mutex_unlock(held);
    fiber_wait(cond, until_us);
    stand_in_pthread_mutex_lock(held);
    return sim_now_us >= until_us ? ETIMEDOUT : 0;
}

STAND_IN(int, pthread_cond_wait, pthread_cond_t *cond, uint8_t *held)
{
    return await_signal(cond, held, NEVER_US);
}

STAND_IN(int, pthread_cond_timedwait, pthread_cond_t *cond, uint8_t *held, struct timespec *at)
{
    return await_signal(cond, held,
                        (uint64_t)at->tv_sec * SECOND_US + (uint64_t)at->tv_nsec / 1000);
}

STAND_IN(int, pthread_cond_broadcast, pthread_cond_t *cond)
{
    fibers_wake(cond);
    return 0;
}

STAND_IN(int, pthread_cond_signal, pthread_cond_t *cond)
{
    fibers_wake(cond);
    return 0;
}

STAND_IN(int, pthread_detach, fiber *thread)
{
    (void)thread;
    sim_fail("a thread is given up");
}

STAND_IN(int, malloc_trim, size_t spare_bytes)
{
    (void)spare_bytes;
    return 0;
}
