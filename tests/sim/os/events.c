/* As much of libevent as the product uses, on simulated descriptors and time. */
#include "base/list.h"
#include "tests/sim/os/network.h"

#include <event2/event.h>
#include <stdlib.h>

struct event_base {
    list events; /* that are pending */
    fiber *waiter;
};

struct event {
    struct event_base *base;
    list link, in_active;
    int fd;
    short kinds, happened;
    uint64_t period_us, due_us;
    event_callback_fn callback;
    void *arg;
};

struct event_config *event_config_new(void)
{
    return malloc(1);
}

int event_config_set_flag(struct event_config *cfg, int flag)
{
    (void)cfg, (void)flag;
    return 0;
}

void event_config_free(struct event_config *cfg)
{
    free(cfg);
}

struct event_base *event_base_new_with_config(const struct event_config *config)
{
    (void)config;
    struct event_base *base = calloc(1, sizeof *base);
    if (base)
        list_init(&base->events);
    return base;
}

void event_base_free(struct event_base *base)
{
    REQUIRE(list_empty(&base->events), "an event outlives its loop");
    free(base);
}

struct event *event_new(struct event_base *base, int fd, short kinds, event_callback_fn callback,
                        void *arg)
{
    struct event *e = malloc(sizeof *e);
    if (!e)
        return NULL;
    *e = (struct event){base, .fd = fd, .kinds = kinds, .callback = callback, .arg = arg};
    list_init(&e->link);
    list_init(&e->in_active);
    return e;
}

int event_add(struct event *ev, const struct timeval *timeout)
{
    ev->period_us = timeout ? (uint64_t)(timeout->tv_sec * SECOND_US + timeout->tv_usec) : 0;
    ev->due_us = timeout ? sim_now_us + ev->period_us : NEVER_US;
    if (list_empty(&ev->link))
        list_append(&ev->base->events, &ev->link);
    fiber_poke(ev->base->waiter, sim_now_us);
    return 0;
}

int event_del(struct event *ev)
{
    list_remove(&ev->link);
    list_remove(&ev->in_active);
    return 0;
}

void event_free(struct event *ev)
{
    event_del(ev);
    free(ev);
}

int event_pending(const struct event *ev, short events, struct timeval *tv)
{
    (void)tv;
    return list_empty(&ev->link) ? 0 : events;
}

/* Puts the events that have happened in `active`, in any order. Returns when the next one will. */
static uint64_t collect(struct event_base *base, list *active, fiber *watcher)
{
    uint64_t next_us = NEVER_US;
    LIST_EACH (struct event, e, &base->events, link) {
        uint64_t ready_us =
            e->fd < 0 ? NEVER_US : descriptor_ready_us(e->fd, e->kinds & EV_WRITE, watcher);
        uint64_t due_us = min_u64(ready_us, e->due_us);
        next_us = min_u64(next_us, due_us);
        if (!active || due_us > sim_now_us)
            continue;
        e->happened = (short)(ready_us <= sim_now_us ? e->kinds & ~EV_PERSIST : EV_TIMEOUT);
        list_append(one_in(&sim_dice, 2) ? active : active->next, &e->in_active);
    }
    return next_us;
}

/* Every turn takes some time, so that a loop that polls does not stop the clock. */
int event_base_loop(struct event_base *base, int flags)
{
    list active;
    list_init(&active);
    do {
        uint64_t soon_us = sim_now_us + between(&sim_dice, 1, 30);
        base->waiter = fiber_self();
        uint64_t next_us = collect(base, NULL, base->waiter);
        fiber_wait(NULL, flags & EVLOOP_NONBLOCK ? soon_us : max_u64(soon_us, next_us));
        base->waiter = NULL;
        collect(base, &active, NULL);
    } while (list_empty(&active) && !(flags & EVLOOP_NONBLOCK));

    for (struct event *e; (e = LIST_POP(&active, struct event, in_active));) {
        if (!(e->kinds & EV_PERSIST))
            list_remove(&e->link);
        else if (e->due_us != NEVER_US)
            e->due_us = sim_now_us + e->period_us;
        e->callback(e->fd, e->happened, e->arg);
    }
    return 0;
}
