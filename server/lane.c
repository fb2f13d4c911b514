#include "server/lane.h"

#include "base/list.h"
#include "base/thread.h"

#include <event2/event.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

typedef struct letter {
    list node;
    arrival client;
} letter;

struct lane {
    const logger *log;
    welcome answer;
    pthread_t thread;
    bool started;

    /* The thread's, once it has started. */
    struct event_base *base;
    struct event *on_doorbell;
    shard_host *host;
    bool has_mail;

    /* The mailbox. */
    int doorbell;
    pthread_mutex_t lock;
    pthread_cond_t visited;
    list letters;
    bool stop, visit_wanted;
    void (*visit)(void *arg, shard_host *h);
    void *visit_arg;
};

static void serve(lane *l, arrival *client)
{
    fault err;
    address_text peer = address_format(&client->peer);
    welcome answer = l->answer;
    answer.version = client->greeting.version;
    if (acceptor_welcome(&client->stream, &answer, &err) != GKV_OK)
        log_debug(l->log, "%s left before its welcome: %s", peer.text, err.message);
    else if (host_adopt(l->host, client->stream, &client->greeting, &client->rights, peer.text,
                        &err) != GKV_OK)
        log_warn(l->log, "cannot serve %s: %s", peer.text, err.message);
}

static letter *take_letter(lane *l)
{
    pthread_mutex_lock(&l->lock);
    letter *next = LIST_POP(&l->letters, letter, node);
    pthread_mutex_unlock(&l->lock);
    return next;
}

/* Returns false when the lane is to stop. */
static bool read_mail(lane *l)
{
    l->has_mail = false;
    pthread_mutex_lock(&l->lock);
    if (l->visit_wanted) {
        if (l->visit)
            l->visit(l->visit_arg, l->host);
        l->visit_wanted = false;
        pthread_cond_signal(&l->visited);
    }
    bool stop = l->stop;
    pthread_mutex_unlock(&l->lock);

    for (letter *next; !stop && (next = take_letter(l)); free(next))
        serve(l, &next->client);
    return !stop;
}

static void on_doorbell(evutil_socket_t fd, short events, void *arg)
{
    (void)events;
    lane *l = arg;
    eventfd_read(fd, &(eventfd_t){0});
    l->has_mail = true;
}

static void *run(void *arg)
{
    lane *l = arg;
    do
        host_turn(l->host);
    while (!l->has_mail || read_mail(l));
    return NULL;
}

static gkv_status build(lane *l, const shard_config *config, fault *err)
{
    l->doorbell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    struct event_config *flags = l->doorbell >= 0 ? event_config_new() : NULL;
    if (flags) {
        event_config_set_flag(flags, EVENT_BASE_FLAG_NOLOCK);
        l->base = event_base_new_with_config(flags);
        event_config_free(flags);
    }
    if (!l->base)
        return fault_errno(err, "cannot make an event loop");
    l->on_doorbell = event_new(l->base, l->doorbell, EV_READ | EV_PERSIST, on_doorbell, l);
    l->host = host_new(l->base, config);
    if (!l->host || !l->on_doorbell || event_add(l->on_doorbell, NULL) != 0)
        return fault_no_memory(err);
    return GKV_OK;
}

gkv_status lane_start(lane *l, unsigned index, fault *err)
{
    char name[16];
    snprintf(name, sizeof name, "lane-%u", index);
    TRY(thread_start(&l->thread, name, run, l, err));
    l->started = true;
    return GKV_OK;
}

shard_host *lane_host(lane *l)
{
    return l->host;
}

gkv_status lane_new(lane **out, const shard_config *config, const welcome *answer, fault *err)
{
    lane *l = malloc(sizeof *l);
    if (!l)
        return fault_no_memory(err);
    *l = (lane){.log = config->log, .answer = *answer};
    pthread_mutex_init(&l->lock, NULL);
    pthread_cond_init(&l->visited, NULL);
    list_init(&l->letters);
    if (build(l, config, err) != GKV_OK) {
        lane_free(l);
        return err->status;
    }
    *out = l;
    return GKV_OK;
}

void lane_stop(lane *l, const char *why)
{
    if (l->started) {
        pthread_mutex_lock(&l->lock);
        l->stop = true;
        pthread_mutex_unlock(&l->lock);
        eventfd_write(l->doorbell, 1);
        pthread_join(l->thread, NULL);
        l->started = false;
    }
    if (l->host)
        host_stop(l->host, why);
}

void lane_free(lane *l)
{
    if (!l)
        return;
    lane_stop(l, "the daemon has failed");
    for (letter *next; (next = take_letter(l)); free(next))
        stream_close(&next->client.stream);
    host_free(l->host, "");
    if (l->on_doorbell)
        event_free(l->on_doorbell);
    if (l->base)
        event_base_free(l->base);
    if (l->doorbell >= 0)
        close(l->doorbell);
    pthread_cond_destroy(&l->visited);
    pthread_mutex_destroy(&l->lock);
    free(l);
}

void lane_adopt(lane *l, arrival *client)
{
    letter *next = malloc(sizeof *next);
    if (!next) {
        acceptor_refuse(&client->stream, &(fault){GKV_E_MEMORY, "the server is out of memory"});
        return;
    }
    next->client = *client;
    pthread_mutex_lock(&l->lock);
    list_append(&l->letters, &next->node);
    pthread_mutex_unlock(&l->lock);
    eventfd_write(l->doorbell, 1);
}

bool lane_visit(lane *l, void (*visit)(void *arg, shard_host *h), void *arg)
{
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec++;

    pthread_mutex_lock(&l->lock);
    l->visit = visit;
    l->visit_arg = arg;
    l->visit_wanted = true;
    eventfd_write(l->doorbell, 1);
    while (l->visit_wanted &&
           pthread_cond_clockwait(&l->visited, &l->lock, CLOCK_MONOTONIC, &deadline) == 0)
        continue;
    bool done = !l->visit_wanted;
    l->visit_wanted = false;
    pthread_mutex_unlock(&l->lock);
    return done;
}
