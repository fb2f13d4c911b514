#include "net/loop.h"

#include "base/clock.h"

#include <event2/event.h>
#include <sched.h>

#define POLL_US 100

void loop_init(loop *l, struct event_base *base)
{
    *l = (loop){.base = base};
    list_init(&l->tasks);
    list_init(&l->conns);
}

void loop_run_tasks(loop *l)
{
    task end = {0};
    list_append(&l->tasks, &end.link);
    for (task *t; (t = LIST_POP(&l->tasks, task, link)) != &end;)
        t->run(t);
}

/* Waking a core that has gone to sleep takes longer than a small round trip. So where the last wait
 * was short, poll for a moment first, and give way to any thread that has real work. */
static void await_events(loop *l)
{
    uint64_t now_us = clock_now_us();
    uint64_t since_us = l->waiting_since_us ? l->waiting_since_us : now_us;
    if (l->brisk && now_us - since_us < POLL_US) {
        l->waiting_since_us = since_us;
        sched_yield();
        event_base_loop(l->base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
        return;
    }
    event_base_loop(l->base, EVLOOP_ONCE);
    l->brisk = clock_now_us() - since_us < POLL_US;
    l->waiting_since_us = 0;
}

void loop_turn(loop *l)
{
    if (list_empty(&l->tasks))
        await_events(l);
    else
        event_base_loop(l->base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    loop_run_tasks(l);
}
