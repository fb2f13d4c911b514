/* One thread's event loop and the connections on it. */
#pragma once

#include "base/list.h"

#include <stdatomic.h>

struct event_base;

/* Work that is put off until the present event has been handled. */
typedef struct task {
    list link;
    void (*run)(struct task *t);
} task;

/* Something that is ready without a system call to say so. While it is busy the loop looks at it on
 * every turn, and otherwise it has an event. Both calls only defer tasks. */
typedef struct polled {
    list link;
    void (*look)(struct polled *s);
    void (*doze)(struct polled *s); /* arranges for an event, and looks once more */
} polled;

typedef struct loop {
    struct event_base *base;
    list tasks;
    list conns;   /* all of them, including those that are saying goodbye */
    size_t stuck; /* connections with bytes that their sockets have not taken */

    list polling; /* the last one to be busy comes last */
    size_t polling_count;
    uint64_t asked_us; /* when the kernel was last asked for events */

    uint64_t waiting_since_us; /* 0 once there has been something to do */
    uint64_t yielded_us, crowded_until_us, shy_until_us;
    bool brisk; /* the last wait was short */

    /* Any thread may read these. */
    _Atomic uint64_t bytes_in, bytes_out;
    uint64_t protocol_errors, timeouts;
} loop;

void loop_init(loop *l, struct event_base *base);

/* Has the task run soon, once however often this is called. */
static inline void loop_defer(loop *l, task *t)
{
    if (list_empty(&t->link))
        list_append(&l->tasks, &t->link);
}

/* Has the loop poll it, until it sleeps or others have been busier. */
void loop_watch(loop *l, polled *s);
void loop_forget(loop *l, polled *s);

/* Runs the tasks that are due now. Those that they defer are left for the next call. */
void loop_run_tasks(loop *l);

/* Handles what is ready, and runs the tasks. If no task is due it may first wait for an event, or
 * return with nothing done. */
void loop_turn(loop *l);

/* Whether it has more to do than to wait for input. */
static inline bool loop_busy(const loop *l)
{
    return l->stuck > 0 || !list_empty(&l->tasks);
}
