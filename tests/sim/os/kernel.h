/* Simulated processes, threads and time. Threads are fibers, and a seed decides which runs next. */
#pragma once

#include "tests/sim/os/dice.h"

/* Defines what the product's calls of `name` go to, except those in the file that defines it. */
#define STAND_IN(type, name, ...)                                                                  \
    type stand_in_##name(__VA_ARGS__) __asm__("__wrap_" #name);                                    \
    type stand_in_##name(__VA_ARGS__)

/* Declares the product's own `name`, as real_`name`. */
#define REAL(type, name, ...) type real_##name(__VA_ARGS__) __asm__("__real_" #name)

#define NEVER_US UINT64_MAX
#define SECOND_US 1000000

/* What goes wrong when a process meets the others of its machine. */
typedef enum obstacle {
    NO_OBSTACLE,
    CANNOT_LISTEN,
    CANNOT_SHARE, /* memory, so that the socket itself carries the frames */
    CANNOT_CALL,
    CANNOT_ACCEPT,
} obstacle;

typedef struct process {
    char name[16];    /* also its host's */
    uint64_t machine; /* 0 if it cannot tell */
    obstacle obstacle;
    bool frozen, disk_fails;
    int64_t calendar_skew_s;
    char sends_bulk; /* a topic, woken when much of what it has sent arrives and more is on its way
                      */

    /* A killed process is cut off from the world, but runs on until it has freed its memory. */
    bool killed;
} process;

typedef struct fiber fiber;

extern uint64_t sim_now_us;
extern dice sim_dice; /* for timing */
extern bool sim_verbose;

/* Runs `body` and all that it starts, to their end. They fail if they are not done by `limit_us`.
 */
void kernel_run(uint64_t seed, uint64_t limit_us, void *(*body)(void *), void *arg);

fiber *fiber_start(process *owner, void *(*body)(void *), void *arg);
fiber *fiber_self(void);
process *process_self(void);
bool fiber_ended(const fiber *f);
void fiber_join(fiber *f);

/* Waits until `until_us`, or until fibers_wake() of `topic` or fiber_poke() names an earlier time.
 */
void fiber_wait(const void *topic, uint64_t until_us);
void fibers_wake(const void *topic);
void fiber_poke(fiber *f, uint64_t at_us); /* accepts NULL */
void fiber_sleep(uint64_t us);

/* Time passes in which nothing runs, as when every machine is suspended. */
void kernel_suspend(uint64_t us);

/* A line of the trace. */
void sim_say(const char *format, ...) PRINTF_LIKE(1, 2);

/* Ends the seed, and the program. */
_Noreturn void sim_fail(const char *format, ...) PRINTF_LIKE(1, 2);

#define REQUIRE(condition, ...) ((condition) ? (void)0 : sim_fail(__VA_ARGS__))
