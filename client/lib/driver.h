/* Decides which thread runs a connection's event loop.
 *
 * A blocking call runs the loop itself, which spares it two switches between threads. Otherwise a
 * background thread does: at once if requests are under way, and after a few idle milliseconds for
 * heartbeats. Only the thread that holds the loop touches the worker, the host and the sockets. */
#pragma once

#include "base/fault.h"
#include "base/list.h"

#include <pthread.h>

struct event;
struct event_base;

typedef struct driver_hooks {
    /* Called by the thread that holds the loop. `accept` takes a posted item; `work` does what can
     * be done at once; `turn` waits for events; `busy` says whether the loop may be left
     * unattended. */
    void (*accept)(void *arg, list *item);
    void (*work)(void *arg);
    void (*turn)(void *arg);
    bool (*busy)(void *arg);
    void *arg;

    /* For how long a caller that `returns` may leave the loop; 0 if none says that. */
    uint64_t absence_us;
} driver_hooks;

typedef enum holder { HELD_BY_NOBODY, HELD_BY_CALLER, HELD_BY_BACKGROUND } holder;

typedef struct driver {
    driver_hooks hooks;
    int wake_fd;
    struct event *wake_event, *alarm;
    pthread_t thread;
    bool started;

    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t for_callers, for_background;
    holder holder;
    uint64_t takings; /* by callers */
    size_t waiting;   /* callers that would run the loop until their condition holds */
    size_t claiming;  /* callers that need it at once */
    list inbox;
    bool lingering; /* the caller that holds it has been waiting long, with nothing to do */
    bool urgent, parked, stopping;
} driver;

gkv_status driver_init(driver *d, struct event_base *base, const driver_hooks *hooks, fault *err);
void driver_stop(driver *d); /* ends the background thread; the caller then has the loop for good */
void driver_fini(driver *d); /* also after a failure */

/* Hands an item to whoever holds the loop. With `will_wait`, the caller is about to drive it. */
void driver_post(driver *d, list *item, bool will_wait);

/* Runs the loop, or waits for whoever does, until `done` or the deadline. `done` may be called with
 * or without the loop. Returns its last answer. A caller that `returns` in a moment if the deadline
 * passes does not wake the background thread for that. */
bool driver_wait(driver *d, bool (*done)(void *arg), void *arg, uint64_t deadline_us, bool returns);

/* Tells waiting callers that their condition may hold. */
void driver_notify(driver *d);

/* Takes the loop, from whomever has it, and gives it back. */
void driver_claim(driver *d);
void driver_release(driver *d);

/* The driver whose loop this thread holds, as in a callback; otherwise NULL. */
const driver *driver_current(void);
