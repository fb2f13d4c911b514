#include "host/host.h"

#include "base/clock.h"
#include "host/disk_thread.h"
#include "net/conn.h"

#include <event2/event.h>
#include <stdlib.h>

struct shard_host {
    loop loop;
    shard *shard;
    disk_thread *disk_thread;
    struct event *timer;
    uint64_t tick_us; /* the period that the timer has */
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
    shard_tick(h->shard, clock_now_us());
    h->tick_us = UINT64_MAX;
    keep_time(h);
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
        host_free(h, "");
        return NULL;
    }
    h->tick_us = UINT64_MAX;
    keep_time(h);
    return h;
}

gkv_status host_use_store(shard_host *h, const store *s, fault *err)
{
    TRY(disk_thread_new(&h->disk_thread, h->loop.base, s, err));
    shard_use_disk(h->shard, disk_thread_disk(h->disk_thread));
    return GKV_OK;
}

void host_stop(shard_host *h, const char *why)
{
    fault reason;
    fault_format(&reason, GKV_E_LOST, "%s", why);
    if (h->shard)
        shard_fail(h->shard, &reason);
    loop_run_tasks(&h->loop);
    conns_free(&h->loop, &reason);
    disk_thread_free(h->disk_thread);
    h->disk_thread = NULL;
}

void host_free(shard_host *h, const char *why)
{
    if (!h)
        return;
    host_stop(h, why);
    shard_free(h->shard);
    if (h->timer)
        event_free(h->timer);
    free(h);
}

gkv_status host_adopt(shard_host *h, stream s, const hello *greeting, const grant *rights,
                      const char *address, fault *err)
{
    conn *c = conn_new(&h->loop, s, shard_pool(h->shard), greeting->timeout_us);
    endpoint end;
    if (c &&
        shard_connect(h->shard, &(visitor){greeting, rights, address, false, conn_wake, c}, &end)) {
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
