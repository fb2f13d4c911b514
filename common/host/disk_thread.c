#include "host/disk_thread.h"

#include "base/clock.h"
#include "base/thread.h"

#include <event2/event.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct disk_thread {
    const store *store;
    int doorbell;
    struct event *on_doorbell;
    pthread_t thread;
    bool started;

    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t has_work;
    list to_do, done;
    bool stopping;
};

static void *run(void *arg)
{
    disk_thread *c = arg;
    pthread_mutex_lock(&c->lock);
    while (!c->stopping || !list_empty(&c->to_do)) {
        disk_request *e = LIST_POP(&c->to_do, disk_request, link);
        if (!e) {
            pthread_cond_wait(&c->has_work, &c->lock);
            continue;
        }
        pthread_mutex_unlock(&c->lock);
        store_run(c->store, e);
        pthread_mutex_lock(&c->lock);
        list_append(&c->done, &e->link);
        eventfd_write(c->doorbell, 1);
    }
    pthread_mutex_unlock(&c->lock);
    return NULL;
}

static void hand_back(disk_thread *c)
{
    for (;;) {
        pthread_mutex_lock(&c->lock);
        disk_request *e = LIST_POP(&c->done, disk_request, link);
        pthread_mutex_unlock(&c->lock);
        if (!e)
            return;
        shard_disk_done(e, clock_now_us());
    }
}

static void on_doorbell(evutil_socket_t fd, short what, void *arg)
{
    (void)what;
    eventfd_read(fd, &(eventfd_t){0});
    hand_back(arg);
}

static void send_request(void *arg, disk_request *e)
{
    disk_thread *c = arg;
    pthread_mutex_lock(&c->lock);
    list_append(&c->to_do, &e->link);
    pthread_cond_signal(&c->has_work);
    pthread_mutex_unlock(&c->lock);
}

disk disk_thread_disk(disk_thread *c)
{
    return (disk){send_request, c};
}

static gkv_status start(disk_thread *c, struct event_base *base, fault *err)
{
    c->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (c->doorbell < 0)
        return fault_errno(err, "cannot make an eventfd");
    c->on_doorbell = event_new(base, c->doorbell, EV_READ | EV_PERSIST, on_doorbell, c);
    if (!c->on_doorbell || event_add(c->on_doorbell, NULL) != 0)
        return fault_no_memory(err);
    TRY(thread_start(&c->thread, "gradkv-disk", run, c, err));
    c->started = true;
    return GKV_OK;
}

gkv_status disk_thread_new(disk_thread **out, struct event_base *base, const store *s, fault *err)
{
    disk_thread *c = calloc(1, sizeof *c);
    if (!c)
        return fault_no_memory(err);
    c->store = s;
    pthread_mutex_init(&c->lock, NULL);
    pthread_cond_init(&c->has_work, NULL);
    list_init(&c->to_do);
    list_init(&c->done);
    gkv_status status = start(c, base, err);
    if (status == GKV_OK)
        *out = c;
    else
        disk_thread_free(c);
    return status;
}

void disk_thread_free(disk_thread *c)
{
    if (!c)
        return;
    if (c->started) {
        pthread_mutex_lock(&c->lock);
        c->stopping = true;
        pthread_cond_signal(&c->has_work);
        pthread_mutex_unlock(&c->lock);
        pthread_join(c->thread, NULL);
        hand_back(c);
    }
    if (c->on_doorbell)
        event_free(c->on_doorbell);
    if (c->doorbell >= 0)
        close(c->doorbell);
    pthread_cond_destroy(&c->has_work);
    pthread_mutex_destroy(&c->lock);
    free(c);
}
