#include "net/postbox.h"

#include <event2/event.h>
#include <sys/eventfd.h>
#include <unistd.h>

static void on_doorbell(evutil_socket_t fd, short what, void *arg)
{
    (void)what;
    postbox *m = arg;
    eventfd_read(fd, &(eventfd_t){0});
    m->on_mail(m->arg);
}

gkv_status postbox_init(postbox *m, struct event_base *base, void (*on_mail)(void *arg), void *arg,
                        fault *err)
{
    *m = (postbox){on_mail, arg, eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    pthread_mutex_init(&m->lock, NULL);
    list_init(&m->items);
    if (m->doorbell < 0)
        return fault_errno(err, "cannot make an eventfd");
    m->on_doorbell = event_new(base, m->doorbell, EV_READ | EV_PERSIST, on_doorbell, m);
    return m->on_doorbell && event_add(m->on_doorbell, NULL) == 0 ? GKV_OK : fault_no_memory(err);
}

void postbox_fini(postbox *m)
{
    if (!m->on_mail)
        return;
    if (m->on_doorbell)
        event_free(m->on_doorbell);
    if (m->doorbell >= 0)
        close(m->doorbell);
    pthread_mutex_destroy(&m->lock);
}

void postbox_post(postbox *m, list *item)
{
    pthread_mutex_lock(&m->lock);
    if (item)
        list_append(&m->items, item);
    pthread_mutex_unlock(&m->lock);
    eventfd_write(m->doorbell, 1);
}

list *postbox_take(postbox *m)
{
    if (!m->on_mail)
        return NULL;
    pthread_mutex_lock(&m->lock);
    list *item = list_pop(&m->items);
    pthread_mutex_unlock(&m->lock);
    return item;
}

bool postbox_is_empty(postbox *m)
{
    pthread_mutex_lock(&m->lock);
    bool empty = list_empty(&m->items);
    pthread_mutex_unlock(&m->lock);
    return empty;
}

void postbox_abandon(postbox *m)
{
    event_free(m->on_doorbell);
}
