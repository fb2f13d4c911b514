#include "host/disk_thread.h"

#include "base/clock.h"
#include "base/thread.h"
#include "net/postbox.h"

#include <stdlib.h>

struct disk_thread {
    const store *store;
    postbox done;
    pthread_t thread;
    bool started;

    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t has_work;
    list to_do;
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
        postbox_post(&c->done, &e->link);
        pthread_mutex_lock(&c->lock);
    }
    pthread_mutex_unlock(&c->lock);
    return NULL;
}

static void hand_back(void *arg)
{
    disk_thread *c = arg;
    for (list *next; (next = postbox_take(&c->done));)
        shard_disk_done(CONTAINER_OF(next, disk_request, link), clock_now_us());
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
    TRY(postbox_init(&c->done, base, hand_back, c, err));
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
    postbox_fini(&c->done);
    pthread_cond_destroy(&c->has_work);
    pthread_mutex_destroy(&c->lock);
    free(c);
}
