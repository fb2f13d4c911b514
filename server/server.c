#include "server/server.h"

#include "base/clock.h"
#include "base/text.h"
#include "net/sharing.h"
#include "server/cluster/membership.h"
#include "server/lane.h"
#include "server/machine.h"
#include "server/monitor/health.h"
#include "server/monitor/metrics.h"
#include "server/monitor/monitor.h"
#include "server/notify.h"
#include "server/quotas.h"
#include "server/saves.h"
#include "server/sum.h"

#include <event2/event.h>
#include <signal.h>
#include <sys/random.h>
#include <unistd.h>

static const int handled_signals[] = {SIGTERM, SIGINT, SIGHUP};

typedef struct server {
    const settings *settings;
    logger log;
    notifier notifier;
    quotas quotas;
    shard_config shards;
    tls_context *security;
    store *store;

    struct event_base *base;
    struct event *signals[COUNT_OF(handled_signals)], *watchdog, *sweeper, *departure;
    acceptor *acceptor;
    monitor *monitor;
    lane *lanes[MAX_LANES];
    unsigned lane_count;
    membership membership;
    cluster_node *cluster; /* NULL without --etcd */

    uint64_t start_time_s, failed_reloads;
} server;

static void on_arrival(void *arg, arrival *client)
{
    server *s = arg;
    if (s->cluster && client->greeting.errand.kind) {
        cluster_receive(s->cluster, client);
        return;
    }
    if (client->greeting.lane < s->lane_count) {
        lane_adopt(s->lanes[client->greeting.lane], client);
        return;
    }
    fault why;
    fault_format(&why, GKV_E_INVALID, "there is no lane %u: the server has %u",
                 client->greeting.lane, s->lane_count);
    acceptor_refuse(&client->stream, &why);
}

static gkv_status visit_lanes(server *s, void (*visit)(void *arg, shard_host *h), void *arg,
                              fault *err)
{
    for (unsigned i = 0; i < s->lane_count; i++)
        if (!lane_visit(s->lanes[i], visit, arg))
            return fault_set(err, GKV_E_TIMEOUT, "lane %u is not responding", i);
    return GKV_OK;
}

/* Needs reading_fini() either way. */
static gkv_status take_reading(server *s, reading *r, fault *err)
{
    *r = (reading){.sum = s->shards.kernels->name,
                   .start_time_s = s->start_time_s,
                   .lanes = s->lane_count,
                   .memory_limit_bytes = s->settings->max_memory,
                   .job_memory_limit_bytes = s->settings->max_job_memory,
                   .failed_reloads = s->failed_reloads,
                   .handshakes = acceptor_get_stats(s->acceptor)};
    reading_begin(r, s->cluster, &s->quotas);
    TRY(visit_lanes(s, reading_add_lane, r, err));
    reading_end(r);
    return GKV_OK;
}

static gkv_status write_page(void *arg, monitor_page page, FILE *out, fault *err)
{
    reading r;
    gkv_status status = take_reading(arg, &r, err);
    if (status == GKV_OK && page == PAGE_METRICS)
        status = metrics_write(&r, out, err);
    else if (status == GKV_OK)
        health_write(&r, page == PAGE_VERBOSE_HEALTH, out);
    reading_fini(&r);
    return status;
}

static void on_watchdog(evutil_socket_t fd, short events, void *arg)
{
    (void)fd, (void)events;
    server *s = arg;
    fault err;
    if (visit_lanes(s, NULL, NULL, &err) == GKV_OK)
        notifier_send(&s->notifier, "WATCHDOG=1");
    else
        log_warn(&s->log, "%s, so the watchdog is not fed", err.message);
}

static void on_sweep(evutil_socket_t fd, short events, void *arg)
{
    (void)fd, (void)events;
    quotas_sweep(&((server *)arg)->quotas);
}

static tls_files tls_files_of(const settings *s)
{
    return (tls_files){
        .key_file = s->keys, .ca = s->tls_ca, .cert = s->tls_cert, .key = s->tls_key};
}

static gkv_status load_security(const settings *s, tls_context **out, fault *err)
{
    tls_files files = tls_files_of(s);
    return tls_context_new(out, &files, err);
}

/* What --check refuses only earns a warning here: clients with keys need no certificate. */
static void warn_if_expired(server *s)
{
    fault why;
    tls_files files = tls_files_of(s->settings);
    if (tls_check_dates(&files, &why) != GKV_OK)
        log_warn(&s->log, "%s", why.message);
}

static void reload(server *s)
{
    fault err;
    tls_context *fresh = NULL;
    notifier_send(&s->notifier, "RELOADING=1");
    if (load_security(s->settings, &fresh, &err) == GKV_OK &&
        (!s->cluster ||
         membership_reload(&s->membership, s->settings, s->cluster, &err) == GKV_OK)) {
        acceptor_set_security(s->acceptor, fresh);
        tls_context_unref(s->security);
        s->security = fresh;
        log_info(&s->log, "reloaded: %s", tls_context_describe(fresh));
        warn_if_expired(s);
    } else {
        tls_context_unref(fresh);
        s->failed_reloads++;
        log_error(&s->log, "keeping the old keys and certificates: %s", err.message);
    }
    notifier_send(&s->notifier, "READY=1");
}

static void on_departure(evutil_socket_t fd, short events, void *arg)
{
    (void)fd, (void)events;
    server *s = arg;
    notifier_send(&s->notifier, "STATUS=handing slots over\nEXTEND_TIMEOUT_USEC=30000000");
    if (cluster_has_left(s->cluster))
        event_base_loopbreak(s->base);
}

/* False if it is to stop at once, as on a second signal. */
static bool begin_departure(server *s)
{
    if (!s->cluster || s->departure)
        return false;
    cluster_leave(s->cluster);
    s->departure = event_new(s->base, -1, EV_PERSIST, on_departure, s);
    return s->departure && event_add(s->departure, &(struct timeval){.tv_usec = 20000}) == 0;
}

static void on_signal(evutil_socket_t number, short events, void *arg)
{
    (void)events;
    server *s = arg;
    if (number == SIGHUP) {
        reload(s);
        return;
    }
    log_info(&s->log, "stopping on %s", number == SIGINT ? "SIGINT" : "SIGTERM");
    notifier_send(&s->notifier, "STOPPING=1");
    if (!begin_departure(s))
        event_base_loopbreak(s->base);
}

static acceptor_config acceptor_config_of(server *s)
{
    bool certificate_only = s->security != NULL; /* or the remedy would not be needed */
    return (acceptor_config){
        .listen = s->settings->listen_address,
        .security = s->security,
        .insecure = s->settings->insecure,
        .remedy = certificate_only ? "give --tls-ca or --keys to check clients, or --insecure"
                                   : "give --keys (see gradkv keygen) or --insecure",
        .log = &s->log,
        .arrived = on_arrival,
        .arg = s};
}

static monitor_config monitor_config_of(server *s)
{
    return (monitor_config){.listen = s->settings->metrics_address,
                            .is_public = s->settings->public_metrics || s->settings->insecure,
                            .write = write_page,
                            .arg = s};
}

/* Loads and checks, and opens no port. Call server_fini() in any case. */
static gkv_status server_init(server *s, const settings *given, fault *err)
{
    *s = (server){.settings = given,
                  .log = {.level = given->log, .program = "gradkvd"},
                  .shards = {.log = &s->log,
                             .budget_open = quotas_open,
                             .budget_close = quotas_close,
                             .budget_arg = &s->quotas},
                  .start_time_s = clock_read_us(CLOCK_REALTIME) / 1000000};
    if (given->mistake.status != GKV_OK)
        log_warn(&s->log, "%s", given->mistake.message);
    notifier_init(&s->notifier, &s->log);
    quotas_init(&s->quotas, given->max_memory, given->max_job_memory);
    TRY(sum_choose(given->sum, &s->shards.kernels, err));
    TRY(load_security(given, &s->security, err));
    TRY(membership_init(&s->membership, given, err));

    acceptor_config clients = acceptor_config_of(s);
    monitor_config monitors = monitor_config_of(s);
    TRY(acceptor_check(&clients, err));
    return given->metrics ? monitor_check(&monitors, err) : GKV_OK;
}

static void server_fini(server *s)
{
    acceptor_free(s->acceptor);
    monitor_free(s->monitor);
    for (unsigned i = 0; i < s->lane_count; i++)
        lane_free(s->lanes[i]);
    cluster_free(s->cluster, &(fault){0});
    membership_fini(&s->membership);

    /* Freeing their events restores the signals' defaults, and a second one would then kill us. */
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (size_t i = 0; i < COUNT_OF(s->signals); i++)
        if (s->signals[i])
            event_free(s->signals[i]);
    if (s->watchdog)
        event_free(s->watchdog);
    if (s->departure)
        event_free(s->departure);
    if (s->sweeper)
        event_free(s->sweeper);
    if (s->base)
        event_base_free(s->base);
    store_close(s->store);
    tls_context_unref(s->security);
    quotas_fini(&s->quotas);
    notifier_fini(&s->notifier);
}

static gkv_status start_events(server *s, fault *err)
{
    s->base = event_base_new();
    if (!s->base)
        return fault_errno(err, "cannot make an event loop");
    signal(SIGXFSZ, SIG_IGN); /* a limit on file sizes fails a checkpoint, as a full disk does */
    signal(SIGPIPE, SIG_IGN); /* from evhttp, or a closed standard output */
    for (size_t i = 0; i < COUNT_OF(s->signals); i++) {
        s->signals[i] = evsignal_new(s->base, handled_signals[i], on_signal, s);
        if (!s->signals[i] || event_add(s->signals[i], NULL) != 0)
            return fault_errno(err, "cannot handle signals");
    }
    s->sweeper = event_new(s->base, -1, EV_PERSIST, on_sweep, s);
    if (!s->sweeper || event_add(s->sweeper, &(struct timeval){.tv_sec = 1}) != 0)
        return fault_no_memory(err);
    if (s->notifier.watchdog_us == 0)
        return GKV_OK;
    struct timeval interval = timeval_from_us(s->notifier.watchdog_us / 4);
    s->watchdog = event_new(s->base, -1, EV_PERSIST, on_watchdog, s);
    return s->watchdog && event_add(s->watchdog, &interval) == 0 ? GKV_OK : fault_no_memory(err);
}

static gkv_status with_saves(server *s, gkv_status (*use)(const saves *s, fault *err), fault *err)
{
    shard *shards[MAX_LANES];
    for (unsigned i = 0; i < s->lane_count; i++)
        shards[i] = host_shard(lane_host(s->lanes[i]));
    return s->store ? use(&(saves){s->store, shards, s->lane_count, &s->log, &s->notifier}, err)
                    : GKV_OK;
}

static gkv_status stop_lanes(server *s, fault *err)
{
    /* Workers pass this on to each other, so it has to say which of their servers it is. */
    char farewell[FAULT_MESSAGE_BYTES], host_name[ADDRESS_HOST_BYTES] = "";
    address bound = acceptor_address(s->acceptor);
    gethostname(host_name, sizeof host_name - 1);
    snprintf(farewell, sizeof farewell, "server %s on %s is shutting down",
             address_format(&bound).text, host_name);
    acceptor_free(s->acceptor);
    s->acceptor = NULL;
    bool stopped = true;
    for (unsigned i = 0; i < s->lane_count; i++)
        stopped &= lane_stop(s->lanes[i], farewell);
    gkv_status status = cluster_free(s->cluster, err);
    s->cluster = NULL;
    fault why;
    if (stopped)
        return with_saves(s, saves_write, &why) == GKV_OK ? status : (*err = why).status;
    s->store = NULL;
    return fault_set(err, GKV_E_TIMEOUT, "cannot save: the disk has done nothing for %s",
                     text_duration(DISK_PATIENCE_US).text);
}

static bool has_map(void *arg, const char *job)
{
    const server *s = arg;
    return s->cluster && cluster_has_map(s->cluster, job);
}

typedef struct job_search {
    const char *job;
    bool found;
} job_search;

static void search_lane(void *arg, shard_host *h)
{
    job_search *search = arg;
    search->found |= shard_knows_job(host_shard(h), search->job);
}

static bool has_plain_job(void *arg, const char *job)
{
    job_search search = {job};
    visit_lanes(arg, search_lane, &search, &(fault){0});
    return search.found;
}

/* Gives the welcome the daemon's name. */
static gkv_status join_cluster(server *s, welcome *answer, fault *err)
{
    address bound = acceptor_address(s->acceptor);
    cluster_config config = membership_config(&s->membership, s->settings, &bound);
    text_copy(answer->name, sizeof answer->name, config.name);
    config.answer = *answer;
    config.shards = &s->shards;
    config.notifier = &s->notifier;
    config.has_plain_job = has_plain_job;
    config.arg = s->shards.has_map_arg = s;
    s->shards.has_map = has_map;
    log_info(&s->log, "it is %s in cluster '%s'", config.name, s->settings->cluster);
    return cluster_join(&s->cluster, &config, err);
}

static gkv_status start_lanes(server *s, fault *err)
{
    uint64_t ids[2];
    if (getentropy(ids, sizeof ids) != 0)
        return fault_errno(err, "cannot get random bytes");
    welcome answer = {
        .lanes = (uint32_t)s->settings->threads,
        .server_id = ids[0],
        .incarnation = ids[1],
        .machine = sharing_machine(),
        .ring_bytes = s->settings->shared_memory == CHOICE_AUTO,
    };
    if (s->settings->etcd)
        TRY(join_cluster(s, &answer, err));
    for (; s->lane_count < answer.lanes; s->lane_count++)
        TRY(lane_new(&s->lanes[s->lane_count], &s->shards, &answer, err));
    for (unsigned i = 0; s->store && i < s->lane_count; i++)
        TRY(host_use_store(lane_host(s->lanes[i]), s->store, err));
    TRY(with_saves(s, saves_load, err));
    for (unsigned i = 0; i < s->lane_count; i++)
        TRY(lane_start(s->lanes[i], i, err));
    return GKV_OK;
}

/* Debian and Ubuntu give a host's own name the address 127.0.1.1. */
static void warn_if_loopback(server *s, const char *flag, const address *given,
                             const address *bound)
{
    if (address_is_loopback(bound) && !address_is_loopback(given))
        log_warn(&s->log,
                 "%s: '%s' resolves to the loopback address %s, so no other host can connect: give "
                 "0.0.0.0:%u, or an address of this host",
                 flag, given->host, bound->host, bound->port);
}

static void announce(server *s)
{
    address bound = acceptor_address(s->acceptor);
    address_text where = address_format(&bound);
    log_info(&s->log, "version %s at %s, %s, %u lane%s, %s kernels, memory limit %s", GKV_VERSION,
             where.text, tls_context_describe(s->security), s->lane_count,
             s->lane_count == 1 ? "" : "s", s->shards.kernels->name,
             text_size(s->settings->max_memory).text);
    if (!address_is_loopback(&bound) && !tls_context_checks_clients(s->security))
        log_warn(&s->log, "anyone who can reach %s can read and change every job", where.text);
    warn_if_loopback(s, "--listen", &s->settings->listen_address, &bound);
    warn_if_expired(s);

    printf("listening on %s\n", where.text);
    if (s->monitor) {
        bound = monitor_address(s->monitor);
        warn_if_loopback(s, "--metrics", &s->settings->metrics_address, &bound);
        printf("metrics on %s\n", address_format(&bound).text);
    }
    fflush(stdout);

    char state[sizeof where + 64];
    snprintf(state, sizeof state, "READY=1\nSTATUS=listening on %s", where.text);
    notifier_send(&s->notifier, state);
}

static gkv_status serve(server *s, fault *err)
{
    acceptor_config clients = acceptor_config_of(s);
    monitor_config monitors = monitor_config_of(s);
    machine_allow_descriptors();
    TRY(start_events(s, err));
    TRY(acceptor_new(&s->acceptor, s->base, &clients, err));
    if (s->settings->metrics && monitor_new(&s->monitor, s->base, &monitors, err) != GKV_OK)
        return fault_prefix(err, "--metrics");
    if (s->settings->data_dir)
        TRY(store_open(&s->store, s->settings->data_dir, err));
    TRY(start_lanes(s, err));
    announce(s);
    if (event_base_dispatch(s->base) != 0)
        return fault_errno(err, "the event loop failed");
    return stop_lanes(s, err);
}

gkv_status server_check(const settings *s, fault *err)
{
    if (s->mistake.status != GKV_OK)
        return (*err = s->mistake).status;
    server checked;
    gkv_status status = server_init(&checked, s, err);
    server_fini(&checked);
    TRY(status);
    tls_files files = tls_files_of(s);
    TRY(tls_check_dates(&files, err));
    return s->data_dir ? store_check(s->data_dir, err) : GKV_OK;
}

gkv_status server_run(const settings *s, fault *err)
{
    server running;
    gkv_status status = server_init(&running, s, err);
    if (status == GKV_OK)
        status = serve(&running, err);
    server_fini(&running);
    return status;
}
