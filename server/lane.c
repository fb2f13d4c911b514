#include "server/lane.h"

#include "base/clock.h"
#include "base/list.h"
#include "base/thread.h"
#include "net/postbox.h"
#include "net/sharing.h"

#include <event2/event.h>
#include <stdio.h>
#include <stdlib.h>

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
    shard_host *host;
    bool has_mail;

    postbox letters;
    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t visited;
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
    if (answer.ring_bytes)
        answer.ring_bytes = sharing_ring_bytes(shard_peer_count(host_shard(l->host)));
    if (acceptor_welcome(client, answer, &err) != GKV_OK)
        log_debug(l->log, "%s left before its welcome: %s", peer.text, err.message);
    else if (host_adopt(l->host, client->stream, &client->greeting, &client->rights, peer.text,
                        &err) != GKV_OK)
        log_warn(l->log, "cannot serve %s: %s", peer.text, err.message);
}

static letter *take_letter(lane *l)
{
    list *next = postbox_take(&l->letters);
    return next ? CONTAINER_OF(next, letter, node) : NULL;
}

static void on_mail(void *arg)
{
    ((lane *)arg)->has_mail = true;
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
    struct event_config *flags = event_config_new();
    if (flags) {
        event_config_set_flag(flags, EVENT_BASE_FLAG_NOLOCK);
        l->base = event_base_new_with_config(flags);
        event_config_free(flags);
    }
    if (!l->base)
        return fault_errno(err, "cannot make an event loop");
    TRY(postbox_init(&l->letters, l->base, on_mail, l, err));
    l->host = host_new(l->base, config);
    return l->host ? GKV_OK : fault_no_memory(err);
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
    cond_init_monotonic(&l->visited);

    if (build(l, config, err) != GKV_OK) {
        lane_free(l);
        return err->status;
    }
    *out = l;
    return GKV_OK;
}

bool lane_stop(lane *l, const char *why)
{
    if (l->started) {
        pthread_mutex_lock(&l->lock);
        l->stop = true;
        pthread_mutex_unlock(&l->lock);
        postbox_post(&l->letters, NULL);
        pthread_join(l->thread, NULL);
        l->started = false;
    }
    return !l->host || host_stop(l->host, why, DISK_PATIENCE_US);
}

void lane_free(lane *l)
{
    if (!l)
        return;
    lane_stop(l, "the daemon has failed");
    for (letter *next; (next = take_letter(l)); free(next))
        stream_close(&next->client.stream);
    host_free(l->host, "", 0);
    postbox_fini(&l->letters);
    if (l->base)
        event_base_free(l->base);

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
    postbox_post(&l->letters, &next->node);
}

bool lane_visit(lane *l, void (*visit)(void *arg, shard_host *h), void *arg)
{
    uint64_t deadline_us = clock_now_us() + 1000000;
    pthread_mutex_lock(&l->lock);
    l->visit = visit;
    l->visit_arg = arg;
    l->visit_wanted = true;
    postbox_post(&l->letters, NULL);
    while (l->visit_wanted && clock_now_us() < deadline_us)
        cond_wait_until(&l->visited, &l->lock, deadline_us);
    bool done = !l->visit_wanted;
    l->visit_wanted = false;
    pthread_mutex_unlock(&l->lock);
    return done;
}
