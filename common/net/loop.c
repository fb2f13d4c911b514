#include "net/loop.h"

#include "base/clock.h"

#include <event2/event.h>
#include <sched.h>

#define POLL_US 100
#define MOST_POLLED 16

/* How long sockets and timers may wait while something is polled. */
#define ASK_EVERY_US 50

/* A yield that takes longer has run another thread. A quicker one does not show that none waits,
 * since the scheduler may pass over a thread that has had its share. So the core counts as crowded
 * for a while. */
#define IDLE_YIELD_US 3
#define CROWDED_US 500

/* One that takes longer than this has given a whole time slice to a thread that computes. A sleeper
 * would have been woken at once, so the loop sleeps for its events for many times as long. */
#define HOGGED_YIELD_US 1000
#define SHYNESS 20
#define LONGEST_SHY_US 200000

void loop_init(loop *l, struct event_base *base)
{
    *l = (loop){.base = base};
    list_init(&l->tasks);
    list_init(&l->conns);
    list_init(&l->polling);
}

void loop_forget(loop *l, polled *s)
{
    l->polling_count -= !list_empty(&s->link);
    list_remove(&s->link);
}

static void keep_polling(loop *l, size_t most)
{
    while (l->polling_count > most) {
        polled *oldest = LIST_HEAD_OF(&l->polling, polled, link);
        loop_forget(l, oldest);
        oldest->doze(oldest);
    }
}

void loop_watch(loop *l, polled *s)
{
    loop_forget(l, s);
    list_append(&l->polling, &s->link);
    l->polling_count++;
    keep_polling(l, MOST_POLLED);
}

/* Handles the events that are ready, without waiting. */
static void glance(loop *l)
{
    if (l->polling_count > 0) {
        uint64_t now_us = clock_now_us();
        if (now_us - l->asked_us < ASK_EVERY_US)
            return;
        l->asked_us = now_us;
    }
    event_base_loop(l->base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
}

void loop_run_tasks(loop *l)
{
    task end = {0};
    list_append(&l->tasks, &end.link);
    for (task *t; (t = LIST_POP(&l->tasks, task, link)) != &end;)
        t->run(t);
}

/* Looking at shared memory takes no system call, so where the core is this thread's alone it is
 * offered only now and then. */
static void give_way(loop *l, uint64_t now_us)
{
    bool alone = now_us >= l->crowded_until_us;
    if (l->polling_count > 0 && alone && now_us - l->yielded_us < ASK_EVERY_US)
        return;
    sched_yield();
    l->yielded_us = clock_now_us();
    uint64_t away_us = l->yielded_us - now_us;
    if (away_us > IDLE_YIELD_US)
        l->crowded_until_us = l->yielded_us + CROWDED_US;
    if (away_us > HOGGED_YIELD_US)
        l->shy_until_us = l->yielded_us + min_u64(SHYNESS * away_us, LONGEST_SHY_US);
}

/* Waking a core that has gone to sleep takes longer than a small round trip. So where the last wait
 * was short, poll for a moment first, and give way to any thread that has real work. */
static void await_events(loop *l)
{
    uint64_t now_us = clock_now_us();
    uint64_t since_us = l->waiting_since_us ? l->waiting_since_us : now_us;
    if (l->brisk && now_us - since_us < POLL_US && now_us >= l->shy_until_us) {
        l->waiting_since_us = since_us;
        give_way(l, now_us);
        glance(l);
        return;
    }
    keep_polling(l, 0);
    event_base_loop(l->base, EVLOOP_ONCE | (list_empty(&l->tasks) ? 0 : EVLOOP_NONBLOCK));
    l->brisk = clock_now_us() - since_us < POLL_US;
    l->waiting_since_us = 0;
}

void loop_turn(loop *l)
{
    LIST_EACH (polled, s, &l->polling, link)
        s->look(s);
    if (list_empty(&l->tasks))
        await_events(l);
    else
        glance(l);
    loop_run_tasks(l);
}
