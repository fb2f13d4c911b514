#include "client/lib/driver.h"

#include "base/clock.h"
#include "base/thread.h"

#include <event2/event.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* For how long the loop may lie idle before the background thread takes it. */
#define IDLE_US 4000

static _Thread_local const driver *current;

const driver *driver_current(void)
{
    return current;
}

static void interrupt_holder(driver *d)
{
    eventfd_write(d->wake_fd, 1);
}

static void on_wake(evutil_socket_t fd, short what, void *arg)
{
    (void)arg;
    eventfd_t count;
    if (what & EV_READ)
        eventfd_read(fd, &count);
}

/* The functions below are entered and left with the lock held. */

static void take(driver *d, holder who)
{
    d->holder = who;
    d->takings += who == HELD_BY_CALLER;
    d->urgent = false;
    current = d;
}

static void give_back(driver *d, bool briefly)
{
    current = NULL;
    d->holder = HELD_BY_NOBODY;
    d->urgent = !list_empty(&d->inbox) || d->hooks.busy(d->hooks.arg);
    if (d->waiting || d->claiming)
        pthread_cond_broadcast(&d->for_callers);
    if ((d->urgent || d->parked) && !(briefly && d->parked && d->hooks.absence_us))
        pthread_cond_signal(&d->for_background);
}

static void work(driver *d)
{
    do {
        list *item = list_pop(&d->inbox);
        bool last = list_empty(&d->inbox);
        pthread_mutex_unlock(&d->lock);
        if (item)
            d->hooks.accept(d->hooks.arg, item);
        if (last)
            d->hooks.work(d->hooks.arg);
        pthread_mutex_lock(&d->lock);
    } while (!list_empty(&d->inbox) && !d->claiming);
}

static void turn(driver *d)
{
    pthread_mutex_unlock(&d->lock);
    d->hooks.turn(d->hooks.arg);
    pthread_mutex_lock(&d->lock);
    if (!list_empty(&d->inbox))
        work(d);
}

static void *run_background(void *arg)
{
    driver *d = arg;
    pthread_mutex_lock(&d->lock);
    for (bool idle = false; !d->stopping;) {
        bool wanted = d->waiting || d->claiming;
        if (d->holder == HELD_BY_NOBODY && !wanted && (d->urgent || idle)) {
            take(d, HELD_BY_BACKGROUND);
            work(d);
            while (!d->waiting && !d->claiming && !d->stopping)
                turn(d);
            give_back(d, false);
            idle = false;
        } else if (idle && d->holder != HELD_BY_NOBODY) {
            /* A long call is under way, and there is no point in looking until it ends. */
            d->parked = true;
            if (d->hooks.absence_us)
                cond_wait_until(&d->for_background, &d->lock, clock_now_us() + d->hooks.absence_us);
            else
                pthread_cond_wait(&d->for_background, &d->lock);
            d->parked = false;
            idle = d->holder != HELD_BY_NOBODY && d->lingering;
        } else {
            uint64_t takings = d->takings;
            cond_wait_until(&d->for_background, &d->lock, clock_now_us() + IDLE_US);
            idle = takings == d->takings;
        }
    }
    pthread_mutex_unlock(&d->lock);
    return NULL;
}

static void drive(driver *d, bool (*done)(void *arg), void *arg, uint64_t deadline_us, bool returns)
{
    take(d, HELD_BY_CALLER);
    d->lingering = returns;
    work(d);
    bool alarmed = false;
    for (uint64_t now_us; !done(arg) && !d->claiming && (now_us = clock_now_us()) < deadline_us;) {
        if (!alarmed || !evtimer_pending(d->alarm, NULL)) {
            struct timeval left = timeval_from_us(deadline_us - now_us);
            alarmed = evtimer_add(d->alarm, &left) == 0;
        }
        turn(d);
    }
    if (alarmed)
        evtimer_del(d->alarm);
    d->lingering = false;
    give_back(d, returns && !done(arg) && !d->claiming);
}

bool driver_wait(driver *d, bool (*done)(void *arg), void *arg, uint64_t deadline_us, bool returns)
{
    pthread_mutex_lock(&d->lock);
    bool over;
    for (bool first = true; !(over = done(arg)) && (first || clock_now_us() < deadline_us);
         first = false) {
        if (d->holder == HELD_BY_NOBODY && !d->claiming) {
            drive(d, done, arg, deadline_us, returns);
            continue;
        }
        if (d->holder == HELD_BY_BACKGROUND)
            interrupt_holder(d);
        d->waiting++;
        cond_wait_until(&d->for_callers, &d->lock, deadline_us);
        d->waiting--;
    }
    pthread_mutex_unlock(&d->lock);
    return over;
}

void driver_notify(driver *d)
{
    pthread_mutex_lock(&d->lock);
    if (d->waiting)
        pthread_cond_broadcast(&d->for_callers);
    pthread_mutex_unlock(&d->lock);
}

void driver_post(driver *d, list *item, bool will_wait)
{
    pthread_mutex_lock(&d->lock);
    bool first = list_empty(&d->inbox);
    list_append(&d->inbox, item);
    if (d->holder != HELD_BY_NOBODY && first) {
        interrupt_holder(d);
    } else if (d->holder == HELD_BY_NOBODY && !will_wait) {
        d->urgent = true;
        pthread_cond_signal(&d->for_background);
    }
    pthread_mutex_unlock(&d->lock);
}

void driver_claim(driver *d)
{
    pthread_mutex_lock(&d->lock);
    d->claiming++;
    while (d->holder != HELD_BY_NOBODY) {
        interrupt_holder(d);
        pthread_cond_wait(&d->for_callers, &d->lock);
    }
    d->claiming--;
    take(d, HELD_BY_CALLER);
    pthread_mutex_unlock(&d->lock);
}

void driver_release(driver *d)
{
    pthread_mutex_lock(&d->lock);
    do
        work(d);
    while (!list_empty(&d->inbox));
    give_back(d, false);
    pthread_mutex_unlock(&d->lock);
}

gkv_status driver_init(driver *d, struct event_base *base, const driver_hooks *hooks, fault *err)
{
    *d = (driver){.hooks = *hooks};
    list_init(&d->inbox);
    pthread_mutex_init(&d->lock, NULL);
    cond_init_monotonic(&d->for_callers);
    cond_init_monotonic(&d->for_background);

    d->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (d->wake_fd < 0)
        return fault_errno(err, "cannot make an eventfd");
    d->wake_event = event_new(base, d->wake_fd, EV_READ | EV_PERSIST, on_wake, NULL);
    d->alarm = evtimer_new(base, on_wake, NULL);
    if (!d->wake_event || !d->alarm || event_add(d->wake_event, NULL) != 0)
        return fault_no_memory(err);
    TRY(thread_start(&d->thread, "gradkv", run_background, d, err));
    d->started = true;
    return GKV_OK;
}

void driver_stop(driver *d)
{
    if (!d->started)
        return;
    pthread_mutex_lock(&d->lock);
    d->stopping = true;
    interrupt_holder(d);
    pthread_cond_signal(&d->for_background);
    pthread_mutex_unlock(&d->lock);
    pthread_join(d->thread, NULL);
    d->started = false;
}

void driver_fini(driver *d)
{
    if (!d->hooks.work)
        return;
    driver_stop(d);
    if (d->wake_event)
        event_free(d->wake_event);
    if (d->alarm)
        event_free(d->alarm);
    if (d->wake_fd >= 0)
        close(d->wake_fd);
    pthread_cond_destroy(&d->for_callers);
    pthread_cond_destroy(&d->for_background);
    pthread_mutex_destroy(&d->lock);
}
