#include "net/loop.h"

#include "base/clock.h"

#include <event2/event.h>
#include <sched.h>

#define SPIN_US 50

void loop_init(loop *l, struct event_base *base)
{
    *l = (loop){.base = base, .spin_us = SPIN_US};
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

void loop_turn(loop *l)
{
    event_base_loop(l->base, EVLOOP_ONCE | (list_empty(&l->tasks) ? 0 : EVLOOP_NONBLOCK));
    loop_run_tasks(l);
}
