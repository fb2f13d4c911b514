#include "host/host.h"

#include "base/clock.h"
#include "host/disk_threads.h"
#include "net/conn.h"

#include <event2/event.h>
#include <stdlib.h>

struct shard_host {
    loop loop;
    shard *shard;
    disk_threads *disk_threads;
    struct event *timer;
    uint64_t tick_us; /* the period that the timer has */
    uint64_t ticked_us;
    task work;
    bool stuck; /* in the disk, which still has some of its memory */
};

static void keep_time(shard_host *h)
{
    uint64_t period_us = shard_tick_period_us(h->shard);
    if (period_us < h->tick_us) {
        struct timeval period = timeval_from_us(period_us);
        event_add(h->timer, &period);
        h->tick_us = period_us;
    }
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    shard_host *h = arg;
    uint64_t now_us = clock_now_us(), pause_us = clock_pause_us(&h->ticked_us, now_us, h->tick_us);
    if (pause_us)
        shard_forgive(h->shard, pause_us, now_us);
    shard_tick(h->shard, now_us);
    h->tick_us = UINT64_MAX;
    keep_time(h);
}

static void want_work(void *arg)
{
    shard_host *h = arg;
    loop_defer(&h->loop, &h->work);
}

static void do_work(task *t)
{
    shard_host *h = CONTAINER_OF(t, shard_host, work);
    if (shard_work(h->shard, clock_now_us()))
        want_work(h);
}

shard_host *host_new(struct event_base *base, const shard_config *config)
{
    shard_host *h = calloc(1, sizeof *h);
    if (!h)
        return NULL;
    loop_init(&h->loop, base);
    h->shard = shard_new(config, clock_read_us(CLOCK_REALTIME) - clock_now_us());
    h->timer = evtimer_new(base, on_timer, h);
    if (!h->shard || !h->timer) {
        host_free(h, "", 0);
        return NULL;
    }
    h->work.run = do_work;
    list_init(&h->work.link);
    shard_use_waker(h->shard, want_work, h);
    h->tick_us = UINT64_MAX;
    keep_time(h);
    return h;
}

static void on_disk_done(void *arg, disk_request *e)
{
    (void)arg;
    shard_disk_done(e, clock_now_us());
}

gkv_status host_use_store(shard_host *h, const store *s, fault *err)
{
    TRY(disk_threads_new(&h->disk_threads, h->loop.base, s, on_disk_done, NULL, err));
    shard_use_disk(h->shard, disk_threads_disk(h->disk_threads));
    return GKV_OK;
}

bool host_stop(shard_host *h, const char *why, uint64_t patience_us)
{
    fault reason;
    fault_format(&reason, GKV_E_LOST, "%s", why);
    if (h->shard && !h->stuck)
        shard_fail(h->shard, &reason);
    loop_run_tasks(&h->loop);
    conns_free(&h->loop, &reason);
    h->stuck |= !disk_threads_free(h->disk_threads, patience_us);
    h->disk_threads = NULL;
    return !h->stuck;
}

bool host_free(shard_host *h, const char *why, uint64_t patience_us)
{
    if (!h)
        return true;
    bool stopped = host_stop(h, why, patience_us);
    if (stopped)
        shard_free(h->shard);
    if (h->timer)
        event_free(h->timer);
    free(h);
    return stopped;
}

gkv_status host_adopt(shard_host *h, stream s, const hello *greeting, const grant *rights,
                      const char *address, fault *err)
{
    conn *c = conn_new(&h->loop, s, shard_pool(h->shard), greeting->timeout_us);
    endpoint end;
    if (c && shard_connect(h->shard, &(visitor){greeting, rights, address, .wake = conn_wake, c},
                           &end)) {
        conn_attach(c, end);
        return GKV_OK;
    }
    fault_format(err, GKV_E_MEMORY, "a server ran out of memory");
    if (c)
        conn_close(c, err, 0);
    return err->status;
}

void host_turn(shard_host *h)
{
    keep_time(h);
    loop_turn(&h->loop);
}

shard *host_shard(shard_host *h)
{
    return h->shard;
}

loop *host_loop(shard_host *h)
{
    return &h->loop;
}

host_stats host_get_stats(const shard_host *h)
{
    return (host_stats){
        .connections = shard_peer_count(h->shard),
        .bytes_in = h->loop.bytes_in,
        .bytes_out = h->loop.bytes_out,
        .buffer_bytes = pool_bytes(shard_pool(h->shard)),
        .protocol_errors = h->loop.protocol_errors,
        .timeouts = h->loop.timeouts,
    };
}
