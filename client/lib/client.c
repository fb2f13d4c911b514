#include "client/lib/client.h"

#include "base/clock.h"
#include "base/hash.h"
#include "base/text.h"
#include "client/lib/control/mesh.h"
#include "client/lib/control/observe.h"
#include "client/lib/control/roaming.h"
#include "client/lib/requests.h"
#include "store/store.h"

#include <event2/event.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#define INTERRUPT_PERIOD_US 100000
#define LONGEST_WAIT_US 60000000

/* What others wait for goes first, since the caller may leave the loop as soon as it hears. */
static void complete(gkv *kv)
{
    if (!list_empty(&kv->completed))
        loop_run_tasks(kv->loop);
    requests_complete(kv);
}

static void work(void *arg)
{
    gkv *kv = arg;
    loop_run_tasks(kv->loop);
    complete(kv);
}

static void turn(void *arg)
{
    gkv *kv = arg;
    if (kv->own_shard)
        host_turn(kv->own_shard);
    else
        loop_turn(kv->loop);
    stop_accepting_when_full(kv);
    complete(kv);
}

static bool busy(void *arg)
{
    const gkv *kv = arg;
    return kv->unreported > 0 || !list_empty(&kv->completed) || loop_busy(kv->loop);
}

static uint64_t tick_period_us(const settings *s)
{
    return min_u64(min_u64(s->stall_warning_us, s->stall_timeout_us) / 4, 1000000);
}

static void on_tick(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    gkv *kv = arg;
    uint64_t now_us = clock_now_us();
    uint64_t pause_us = clock_pause_us(&kv->ticked_us, now_us, tick_period_us(&kv->settings));
    if (pause_us)
        worker_forgive(kv->worker, pause_us, now_us);
    worker_tick(kv->worker, now_us);
    stop_accepting_when_full(kv);
}

static void on_failure(void *arg, const fault *why, uint32_t flags)
{
    gkv *kv = arg;
    kv->failure = *why;
    kv->failed = true;
    roaming_cut(kv);
    flags = kv->leaving ? CONN_QUIET : flags;
    for (uint32_t i = 0; i < worker_link_count(kv->worker); i++) {
        conn *c = kv->conns[i];
        kv->conns[i] = NULL;
        if (c)
            conn_close(c, why, flags);
    }
    local_link_close(&kv->to_own_relay, why, CONN_QUIET);
    local_link_close(&kv->to_own_shard, why, flags);
}

static void on_parting(void *arg, uint32_t link)
{
    gkv *kv = arg;
    conn *c = kv->conns[link];
    kv->conns[link] = NULL;
    if (c)
        conn_close(c, &(fault){GKV_E_LOST, "it has closed"}, CONN_QUIET);
}

static void on_toiling(void *arg)
{
    conns_keep_alive(((gkv *)arg)->loop);
}

static gkv_status pass_to_relay(void *arg, uint32_t rank, const frame *f, slice payload,
                                uint64_t now_us, fault *err)
{
    return worker_take_for_relay(((gkv *)arg)->worker, rank, f, payload, now_us, err);
}

/* libevent ends the process if it cannot open a base's epoll descriptor and pipe. */
static bool descriptors_are_left(void)
{
    int fds[3];
    size_t count = 0;
    while (count < COUNT_OF(fds) && (fds[count] = eventfd(0, EFD_CLOEXEC)) >= 0)
        count++;
    for (size_t i = 0; i < count; i++)
        close(fds[i]);
    return count == COUNT_OF(fds);
}

/* Only one thread at a time uses the base, and libevent's own locks are a setting of the process.
 */
static struct event_base *new_base(void)
{
    struct event_config *config = descriptors_are_left() ? event_config_new() : NULL;
    if (!config)
        return NULL;
    event_config_set_flag(config, EVENT_BASE_FLAG_NOLOCK | EVENT_BASE_FLAG_IGNORE_ENV);
    struct event_base *base = event_base_new_with_config(config);
    event_config_free(config);
    return base;
}

worker *client_new_worker(gkv *kv)
{
    const settings *s = &kv->settings;
    uint64_t salt = hash_text(kv->greeting.who.host, (uintptr_t)kv ^ (uint64_t)kv->pid);
    return worker_new(&(worker_config){
        .kernels = kernels_best(),
        .log = &kv->log,
        .stall_warning_us = s->stall_warning_us,
        .stall_timeout_us = s->stall_timeout_us,
        .priority = s->key_defaults.spec.priority,
        .observer = is_observer(kv),
        .deterministic = s->deterministic,
        .survives_loss = s->on_loss == ON_LOSS_CONTINUE && !is_observer(kv),
        .pins = is_observer(kv) && !s->checkpoint,
        .ring = s->algorithm == ALGORITHM_RING,
        .seed = hash_u64(clock_read_us(CLOCK_REALTIME), salt) | 1,
        .failed = on_failure,
        .parted = on_parting,
        .toiling = on_toiling,
        .arg = kv,
    });
}

static bool start_worker(gkv *kv)
{
    kv->worker = client_new_worker(kv);
    struct timeval period = timeval_from_us(tick_period_us(&kv->settings));
    kv->ticked_us = clock_now_us();
    kv->ticker = event_new(kv->base, -1, EV_PERSIST, on_tick, kv);
    return kv->worker && kv->ticker && event_add(kv->ticker, &period) == 0;
}

/* Each rank has a directory of its own, so ranks may share a file system or not. */
static gkv_status open_store(gkv *kv, fault *err)
{
    char *path;
    if (asprintf(&path, "%s/rank-%u", kv->settings.data_dir, kv->settings.rank) < 0)
        return fault_no_memory(err);
    gkv_status status = store_open(&kv->store, path, err);
    free(path);
    return status == GKV_OK ? host_use_store(kv->own_shard, kv->store, err) : status;
}

static bool *map_unforked(void)
{
    bool *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return NULL;
    *page = madvise(page, 1, MADV_WIPEONFORK) == 0;
    return page;
}

gkv_status client_start(gkv *kv, fault *err)
{
    static const logger silent = {0}; /* the worker reports whatever its own shard would */
    list_init(&kv->completed);
    list_init(&kv->asides.all);
    pthread_mutex_init(&kv->asides.lock, NULL);
    reconnection_init(&kv->reconnection);
    gate_init(&kv->gate);
    kv->unforked = map_unforked();
    kv->base = new_base();
    if (!kv->base)
        return fault_errno(err, "cannot make an event loop");
    loop_init(&kv->own_loop, kv->base);
    kv->loop = &kv->own_loop;
    if (kv->settings.mode != MODE_PS) {
        kv->own_shard = host_new(kv->base, &(shard_config){.kernels = kernels_best(),
                                                           .log = &silent,
                                                           .relay = pass_to_relay,
                                                           .relay_arg = kv});
        if (!kv->own_shard)
            return fault_no_memory(err);
        kv->loop = host_loop(kv->own_shard);
        if (!has_servers(kv) && kv->settings.data_dir && !kv->settings.temporary)
            TRY(open_store(kv, err));
    }
    local_link_init(&kv->to_own_shard, kv->loop);
    local_link_init(&kv->to_own_relay, kv->loop);
    if (!start_worker(kv))
        return fault_no_memory(err);
    uint64_t absence_us = kv->hooks.interrupted ? min_u64(kv->settings.timeout_us / 8, 250000) : 0;
    return driver_init(&kv->driver, kv->base,
                       &(driver_hooks){request_accept, work, turn, busy, kv, absence_us}, err);
}

void client_free(gkv *kv)
{
    roaming_stop(kv);
    driver_stop(&kv->driver);
    fault closed;
    fault_format(&closed, GKV_E_LOST, "%s has closed its connection", kv->greeting.who.name);
    if (kv->worker)
        worker_fail(kv->worker, &closed, 0);
    acceptor_free(kv->acceptor);
    if (!host_free(kv->own_shard, kv->failed ? kv->failure.message : closed.message,
                   kv->settings.stall_timeout_us))
        kv->store = NULL;
    if (kv->base) {
        conns_free(&kv->own_loop, &closed);
        requests_complete(kv);
    }
    store_close(kv->store);
    tracer_free(kv->tracer);
    worker_free(kv->worker);
    driver_fini(&kv->driver);
    reconnection_fini(&kv->reconnection);
    if (kv->ticker)
        event_free(kv->ticker);
    if (kv->base)
        event_base_free(kv->base);
    tls_context_unref(kv->security);
    settings_fini(&kv->settings);
    writer_fini(&kv->state);
    roaming_free(kv);
    free(kv->conns);
    free(kv->links);
    if (kv->unforked)
        munmap(kv->unforked, 1);
    free(kv);
}

gkv_status client_check(const gkv *kv, fault *err)
{
    if (!kv)
        return fault_set(err, GKV_E_INVALID, "the connection is NULL");
    if (!(kv->unforked && *kv->unforked) && kv->pid != getpid())
        return fault_set(err, GKV_E_INVALID,
                         "this connection belongs to process %d, and cannot be used after a fork: "
                         "open another",
                         (int)kv->pid);
    return GKV_OK;
}

gkv_status client_check_blocking(const gkv *kv, fault *err)
{
    TRY(client_check(kv, err));
    if (driver_current())
        return fault_set(err, GKV_E_INVALID, "a callback cannot make a call that blocks");
    return GKV_OK;
}

gkv_status client_health(const gkv *kv, fault *err)
{
    if (!kv->failed)
        return GKV_OK;
    *err = kv->failure;
    return err->status;
}

void client_fail(gkv *kv, const fault *why, uint32_t flags)
{
    bool held = driver_current() == &kv->driver;
    if (!held)
        driver_claim(&kv->driver);
    worker_fail(kv->worker, why, flags);
    if (!held)
        driver_release(&kv->driver);
}

static _Thread_local const atomic_bool *own_interruption;

void interrupt_this_thread_by(const atomic_bool *flag)
{
    own_interruption = flag;
}

bool client_interrupted(const gkv *kv)
{
    if (own_interruption)
        return *own_interruption;
    return kv->hooks.interrupted && kv->hooks.interrupted(kv->hooks.arg);
}

bool client_is_idle(gkv *kv)
{
    return worker_idle(kv->worker) && list_empty(&kv->completed) && gate_is_idle(kv);
}

typedef struct goal {
    gkv *kv;
    bool (*holds)(gkv *kv);
    bool held;
} goal;

static bool goal_met(void *arg)
{
    goal *c = arg;
    if (!c->held && driver_current() == &c->kv->driver)
        c->held = c->holds(c->kv);
    return c->held;
}

gkv_status client_wait(gkv *kv, bool (*done)(void *arg), void *arg, uint64_t deadline_us)
{
    uint64_t period_us = kv->hooks.interrupted ? INTERRUPT_PERIOD_US : LONGEST_WAIT_US, moved = 0;
    for (bool quiet = false;;) {
        uint64_t until_us = min_u64(deadline_us, clock_now_us() + period_us);
        bool returns = quiet && until_us < deadline_us;
        if (driver_wait(&kv->driver, done, arg, until_us, returns))
            return GKV_OK;
        if (until_us == deadline_us)
            return GKV_E_PENDING;
        if (client_interrupted(kv)) {
            driver_wait(&kv->driver, done, arg, 0, false);
            return GKV_E_INTERRUPTED;
        }
        uint64_t before = moved;
        moved = kv->loop->bytes_in + kv->loop->bytes_out;
        quiet = moved - before < KIB; /* heartbeats, at most */
    }
}

gkv_status client_run_until(gkv *kv, bool (*done)(gkv *kv), uint64_t deadline_us, fault *err)
{
    gkv_status status = client_wait(kv, goal_met, &(goal){kv, done}, deadline_us);
    if (status == GKV_OK)
        return GKV_OK;
    return fault_set(err, status, status == GKV_E_PENDING ? "the time has run out" : "interrupted");
}

static bool never(void *arg)
{
    (void)arg;
    return false;
}

gkv_status client_pause(gkv *kv, uint64_t until_us, fault *err)
{
    if (client_wait(kv, never, NULL, until_us) == GKV_E_INTERRUPTED || client_interrupted(kv))
        return fault_set(err, GKV_E_INTERRUPTED, "interrupted");
    return GKV_OK;
}

static bool has_no_rounds(gkv *kv)
{
    return !worker_in_rounds(kv->worker) && gate_is_idle(kv);
}

gkv_status await_rounds(gkv *kv, fault *err)
{
    return client_run_until(kv, has_no_rounds, UINT64_MAX, err);
}

seat seat_of(const gkv *kv, uint32_t index)
{
    if (index >= shard_count(kv))
        return (seat){index - shard_count(kv), (uint32_t)kv->settings.size, 0, 1};
    const layout *l = worker_layout(kv->worker);
    uint32_t server = 0;
    while (index >= l->first_shard[server + 1])
        server++;
    const uint32_t *first = &l->first_shard[server];
    uint32_t servers = has_servers(kv) ? l->servers : (uint32_t)kv->settings.size;
    return (seat){server, servers, index - first[0], first[1] - first[0]};
}

address_text server_of(const gkv *kv, uint32_t server)
{
    address_text name;
    if (kv->roaming)
        return roaming_server(kv, server);
    if (has_servers(kv) && server < kv->settings.address_count)
        return address_format(&kv->settings.addresses[server]);
    snprintf(name.text, sizeof name.text, "rank %u", server);
    return name;
}

address_text name_holder(const gkv *kv, uint32_t server)
{
    address_text name = server_of(kv, server);
    if (kv->roaming)
        text_append(name.text, sizeof name.text, " (slot %u)", server);
    return name;
}

gkv_status check_job(gkv *kv, fault *err)
{
    if (kv->no_job.status != GKV_OK)
        return (*err = kv->no_job).status;
    return kv->unreadable ? check_readable(kv, err) : GKV_OK;
}
