#include "host/disk_threads.h"

#include "base/clock.h"
#include "base/thread.h"
#include "net/postbox.h"

#include <stdlib.h>

#define MOST_THREADS 256

struct disk_threads {
    const store *store;
    postbox done;
    disk_done_fn *hand_back;
    void *hand_back_arg;

    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t has_work, has_finished;
    list to_do, running;
    size_t busy_queues;
    pthread_t threads[MOST_THREADS];
    size_t count;
    pthread_t retired; /* the last to have gone, which the next to go joins */
    bool has_retired;
    bool stopping;
};

static bool has_queue(const list *requests, const void *queue)
{
    LIST_EACH (disk_request, e, requests, link)
        if (e->queue == queue)
            return true;
    return false;
}

static disk_request *find_work(const disk_threads *d)
{
    LIST_EACH (disk_request, e, &d->to_do, link)
        if (!has_queue(&d->running, e->queue))
            return e;
    return NULL;
}

/* Ends the calling thread's part, and unlocks. */
static void retire(disk_threads *d)
{
    size_t own = 0;
    while (!pthread_equal(d->threads[own], pthread_self()))
        own++;
    d->threads[own] = d->threads[--d->count];
    pthread_t forerunner = d->retired;
    bool joins = d->has_retired;
    d->retired = pthread_self();
    d->has_retired = true;
    pthread_mutex_unlock(&d->lock);
    if (joins)
        pthread_join(forerunner, NULL);
}

static void *run(void *arg)
{
    disk_threads *d = arg;
    pthread_mutex_lock(&d->lock);
    while (!d->stopping) {
        disk_request *e = find_work(d);
        if (!e && d->count > max_u64(d->busy_queues, 1)) {
            retire(d);
            return NULL;
        }
        if (!e) {
            pthread_cond_wait(&d->has_work, &d->lock);
            continue;
        }
        list_remove(&e->link);
        list_append(&d->running, &e->link);
        e->progress_us = clock_now_us();
        pthread_mutex_unlock(&d->lock);
        store_run(d->store, e);
        pthread_mutex_lock(&d->lock);
        list_remove(&e->link);
        d->busy_queues -= !has_queue(&d->to_do, e->queue);
        postbox_post(&d->done, &e->link);
        pthread_cond_signal(&d->has_finished);
    }
    pthread_mutex_unlock(&d->lock);
    return NULL;
}

/* With the lock. */
static gkv_status add_thread(disk_threads *d, fault *err)
{
    TRY(thread_start(&d->threads[d->count], "gradkv-disk", run, d, err));
    d->count++;
    return GKV_OK;
}

static void send_request(void *arg, disk_request *e)
{
    disk_threads *d = arg;
    pthread_mutex_lock(&d->lock);
    d->busy_queues += !has_queue(&d->to_do, e->queue) && !has_queue(&d->running, e->queue);

    list_append(&d->to_do, &e->link);
    pthread_cond_signal(&d->has_work);
    fault ignored; /* the others will get to it */
    if (d->count < min_u64(d->busy_queues, MOST_THREADS))
        add_thread(d, &ignored);
    pthread_mutex_unlock(&d->lock);
}

disk disk_threads_disk(disk_threads *d)
{
    return (disk){send_request, d};
}

static void hand_back(void *arg)
{
    disk_threads *d = arg;
    for (list *next; (next = postbox_take(&d->done));)
        d->hand_back(d->hand_back_arg, CONTAINER_OF(next, disk_request, link));
}

gkv_status disk_threads_new(disk_threads **out, struct event_base *base, const store *s,
                            disk_done_fn *done, void *done_arg, fault *err)
{
    disk_threads *d = calloc(1, sizeof *d);
    if (!d)
        return fault_no_memory(err);
    d->store = s;
    d->hand_back = done;
    d->hand_back_arg = done_arg;
    pthread_mutex_init(&d->lock, NULL);
    pthread_cond_init(&d->has_work, NULL);
    cond_init_monotonic(&d->has_finished);
    list_init(&d->to_do);
    list_init(&d->running);
    gkv_status status = postbox_init(&d->done, base, hand_back, d, err);
    pthread_mutex_lock(&d->lock);
    if (status == GKV_OK)
        status = add_thread(d, err);
    pthread_mutex_unlock(&d->lock);
    if (status == GKV_OK)
        *out = d;
    else
        disk_threads_free(d, 0);
    return status;
}

/* False if it is stuck. `*idle` says whether there was nothing to wait for. */
static bool await_requests(disk_threads *d, uint64_t patience_us, bool *idle)
{
    pthread_mutex_lock(&d->lock);
    *idle = d->busy_queues == 0;
    while (d->busy_queues > 0) {
        uint64_t now_us = clock_now_us(), progress_us = list_empty(&d->running) ? now_us : 0;
        LIST_EACH (disk_request, e, &d->running, link)
            progress_us = max_u64(progress_us, e->progress_us);
        if (now_us >= progress_us + patience_us)
            break;
        cond_wait_until(&d->has_finished, &d->lock, progress_us + patience_us);
    }
    bool finished = d->busy_queues == 0;
    pthread_mutex_unlock(&d->lock);
    return finished;
}

bool disk_threads_free(disk_threads *d, uint64_t patience_us)
{
    if (!d)
        return true;
    bool finished = true;
    for (bool idle = false; finished && !idle;) { /* one that is handed back may cause another */
        hand_back(d);
        finished = await_requests(d, patience_us, &idle);
        idle &= postbox_is_empty(&d->done);
    }
    pthread_mutex_lock(&d->lock);
    d->stopping = true;
    pthread_cond_broadcast(&d->has_work);
    pthread_mutex_unlock(&d->lock);
    for (size_t i = 0; i < d->count; i++)
        (void)(finished ? pthread_join(d->threads[i], NULL) : pthread_detach(d->threads[i]));
    if (d->has_retired)
        pthread_join(d->retired, NULL);
    if (!finished) {
        postbox_abandon(&d->done);
        return false;
    }
    postbox_fini(&d->done);
    pthread_cond_destroy(&d->has_finished);
    pthread_cond_destroy(&d->has_work);
    pthread_mutex_destroy(&d->lock);
    free(d);
    return true;
}
