/* Reading the time. Pure modules never include this: they are told the time. */
#pragma once

#include <stdint.h>
#include <sys/time.h>
#include <time.h>

static inline uint64_t clock_read_us(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

static inline uint64_t clock_now_us(void)
{
    return clock_read_us(CLOCK_MONOTONIC);
}

/* For a timer that fires every `period_us`: for how long, if at all, this process has not run since
 * it last did. That is nobody else's silence or delay. */
static inline uint64_t clock_pause_us(uint64_t *fired_us, uint64_t now_us, uint64_t period_us)
{
    uint64_t gap_us = *fired_us ? now_us - *fired_us : 0;
    *fired_us = now_us;
    return gap_us > 2 * period_us + 20000 ? gap_us - period_us : 0;
}

static inline struct timeval timeval_from_us(uint64_t us)
{
    return (struct timeval){(time_t)(us / 1000000), (suseconds_t)(us % 1000000)};
}
