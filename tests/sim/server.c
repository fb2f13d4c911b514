#include "tests/sim/server.h"

#include "host/host.h"
#include "net/acceptor.h"
#include "server/cluster/cluster.h"
#include "server/saves.h"
#include "tests/sim/census.h"
#include "tests/sim/os/disk.h"
#include "tests/sim/play.h"
#include "tests/sim/replicas/register.h"

#include <event2/event.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct lane {
    struct event_base *base;
    struct event *bell;
    shard_host *host;
    fiber *fiber;
    bool stopping;
} lane;

typedef struct server {
    process process;
    cluster *cluster;
    uint32_t index;
    struct server *predecessor;
    char directory[16];
    bool serving, stopping;
    welcome welcome;
    budget memory;
    uint64_t neighbour_bytes;
    logger log;
    lane lanes[MAX_SIM_LANES];
    cluster_node *node; /* may be NULL */
    fiber *fiber;
} server;

static budget *open_budget(void *arg, const char *job)
{
    (void)job;
    return &((server *)arg)->memory;
}

static void close_budget(void *arg, budget *b)
{
    (void)arg, (void)b;
}

static void on_arrival(void *arg, arrival *client)
{
    server *s = arg;
    fault ignored;
    if (s->node && client->greeting.errand.kind && !s->process.killed)
        cluster_receive(s->node, client);
    else if (s->process.killed || s->stopping || client->greeting.lane >= s->welcome.lanes)
        stream_close(&client->stream);
    else if (acceptor_welcome(client, s->welcome, &ignored) == GKV_OK)
        host_adopt(s->lanes[client->greeting.lane].host, client->stream, &client->greeting,
                   &client->rights, client->peer.host, &ignored);
}

static void on_bell(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    ((lane *)arg)->stopping = true;
}

static void *lane_main(void *arg)
{
    lane *l = arg;
    while (!process_self()->killed && !l->stopping)
        host_turn(l->host);
    return NULL;
}

/* Now and then it borrows all that is free, so the copies of a slot have different room. */
static void *borrower_main(void *arg)
{
    server *s = arg;
    dice d = {roll(s->cluster->dice)};
    while (!s->stopping && !s->process.killed) {
        uint64_t bytes = one_in(&d, 3) ? s->memory.limit_bytes : 0;
        budget_grant(&s->memory, CLAIM_LOAN, bytes);
        fiber_wait(s, sim_now_us + any_scale(&d, 1000, TIMEOUT_US));
        budget_repay(&s->memory, bytes);
    }
    return NULL;
}

static void serve(server *s)
{
    lane *end = s->lanes + s->welcome.lanes;
    for (lane *l = s->lanes; l < end; l++)
        l->fiber = fiber_start(&s->process, lane_main, l);
    acceptor *door;
    fault why;
    acceptor_new(&door, s->lanes->base, &(acceptor_config){.arrived = on_arrival, .arg = s}, &why);
    s->serving = true;
    fibers_wake(&s->serving);
    fiber *borrower = s->node ? fiber_start(&s->process, borrower_main, s) : NULL;
    while (!s->stopping && !s->process.killed)
        fiber_wait(s, NEVER_US);
    if (borrower)
        fiber_join(borrower);
    if (s->node)
        cluster_leave(s->node);
    while (s->node && !s->process.killed && !cluster_has_left(s->node))
        fiber_sleep(TIMEOUT_US / 50);
    s->serving = s->serving && !s->node;
    acceptor_free(door);
    char farewell[64];
    snprintf(farewell, sizeof farewell, "server %s is shutting down", s->process.name);
    for (lane *l = s->lanes; l < end; l++) {
        evtimer_add(l->bell, &(struct timeval){0});
        fiber_join(l->fiber);
        host_stop(l->host, farewell, 60 * SECOND_US);
    }
}

static void join_cluster(server *s, const shard_config *shards)
{
    static const notifier nobody = {.fd = -1};
    snprintf(s->welcome.name, sizeof s->welcome.name, "%s:1", s->process.name);
    cluster_config config = {register_client(),
                             s->welcome.name,
                             .peer_timeout_us = TIMEOUT_US * 2 / 5,
                             s->cluster->durable ? s->directory : NULL,
                             s->welcome,
                             shards,
                             &nobody};
    REQUIRE(cluster_join(&s->node, &config, &(fault){0}) == GKV_OK, "it cannot join");
}

static void *server_main(void *arg)
{
    server *s = arg;
    shard_config config = {kernels_best(), &s->log, open_budget, close_budget, s};
    store *files = NULL;
    fault why = {0};
    gkv_status status = s->cluster->durable ? store_open(&files, s->directory, &why) : GKV_OK;
    shard *shards[MAX_SIM_LANES];
    for (uint32_t i = 0; i < s->welcome.lanes; i++) {
        lane *l = &s->lanes[i];
        l->base = event_base_new_with_config(NULL);
        l->bell = evtimer_new(l->base, on_bell, l);
        l->host = host_new(l->base, &config);
        shards[i] = host_shard(l->host);
        if (files && status == GKV_OK)
            status = host_use_store(l->host, files, &why);
    }
    saves jobs = {files, shards, s->welcome.lanes, &s->log, &(notifier){.fd = -1}};
    if (files && status == GKV_OK)
        status = saves_load(&jobs, &why);
    REQUIRE(status == GKV_OK || s->process.killed, "it cannot start: %s", why.message);
    if (s->cluster->has_register)
        join_cluster(s, &config);
    serve(s);
    REQUIRE(cluster_free(s->node, &why) == GKV_OK || s->process.killed, "%s", why.message);
    if (!s->process.killed && (!files || saves_write(&jobs, &why) != GKV_OK)) {
        REQUIRE(!files || s->process.killed || s->cluster->disk_has_failed, "%s", why.message);
        s->cluster->wiped |= 1U << s->index;
    }
    process_kill(&s->process);
    for (lane *l = s->lanes; l < s->lanes + s->welcome.lanes; l++) {
        host_free(l->host, "", 0);
        event_free(l->bell);
        event_base_free(l->base);
    }
    store_close(files);
    REQUIRE(s->memory.used_bytes + s->memory.borrowed_bytes == s->neighbour_bytes,
            "it ends with memory reserved");
    return NULL;
}

void server_start(cluster *c, uint32_t index)
{
    server *old = c->servers[index];
    if (old && old->stopping)
        fiber_join(old->fiber);
    if (old && !old->process.killed)
        return;
    if (old)
        census_note("a server", "is started again");
    uint32_t lanes =
        old && one_in(c->dice, 3) ? between(c->dice, 1, MAX_SIM_LANES) : c->lanes[index];
    server *s = c->servers[index] = malloc(sizeof *s);
    REQUIRE(s, "out of memory");
    *s = (server){
        .cluster = c,
        .index = index,
        .predecessor = old,
        .welcome = {WIRE_VERSION, lanes, index + 1, sim_now_us},
        .memory = {.limit_bytes = GIB, .label = "the limit"},
        .log = {sim_verbose ? GKV_LOG_INFO : 0, play_log},
    };
    s->process.machine = s->welcome.machine = c->machines[index];
    s->process.calendar_skew_s = old ? old->process.calendar_skew_s : 0;
    snprintf(s->process.name, sizeof s->process.name, "srv%u", index);
    snprintf(s->directory, sizeof s->directory, "/srv%u", index);
    s->fiber = fiber_start(&s->process, server_main, s);
}

void servers_start(cluster *c)
{
    for (uint32_t i = 0; i < c->size; i++)
        server_start(c, i);
}

void server_stop(cluster *c, uint32_t index)
{
    server *s = c->servers[index];
    s->stopping = true;
    fibers_wake(s);
}

void server_kill(cluster *c, uint32_t index)
{
    server *s = c->servers[index];
    process_kill(&s->process);
    disk_lose_power(s->directory);
    c->wiped |= 1U << index;
    fibers_wake(s);
}

void server_await_end(const cluster *c, uint32_t index)
{
    for (server *s = c->servers[index]; s; s = s->predecessor)
        fiber_join(s->fiber);
}

process *server_process(const cluster *c, uint32_t index)
{
    return &c->servers[index]->process;
}

const char *server_directory(const cluster *c, uint32_t index)
{
    return c->servers[index]->directory;
}

uint64_t servers_reserved_bytes(const cluster *c)
{
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < c->size; i++)
        bytes += c->servers[i]->memory.used_bytes;
    return bytes;
}

void server_fill_memory(cluster *c, uint32_t index, uint64_t spare_bytes)
{
    server *s = c->servers[index];
    while (!s->serving)
        fiber_wait(&s->serving, NEVER_US);
    uint64_t limit = s->memory.limit_bytes;
    uint64_t bytes = limit - min_u64(limit, s->memory.used_bytes + spare_bytes);
    budget_force(&s->memory, bytes);
    s->neighbour_bytes += bytes;
}

void servers_free_memory(cluster *c)
{
    for (uint32_t i = 0; i < c->size; i++) {
        server *s = c->servers[i];
        budget_release(&s->memory, s->neighbour_bytes);
        s->neighbour_bytes = 0;
    }
}

typedef struct headcount {
    int balance;
    bool is_busy;
} headcount;

static void count_copy(void *arg, const char *job, uint32_t index, const replica_standing *standing)
{
    (void)job, (void)index;
    headcount *h = arg;
    h->balance += (standing->backing == BACKING_WHOLE) - (standing->role == ROLE_FOLLOWING);
    h->is_busy |= standing->role == ROLE_ORPHANED || standing->backing == BACKING_SEEDING ||
                  standing->backing == BACKING_LOST;
}

bool cluster_is_calm(const cluster *c)
{
    headcount h = {0};
    for (uint32_t i = 0; i < c->size; i++) {
        const server *s = c->servers[i];
        if (!s->serving || s->stopping || s->process.killed ||
            !cluster_visit(s->node, &(cluster_visitor){.copy = count_copy, .arg = &h}))
            return false;
    }
    return h.balance == 0 && !h.is_busy;
}

void cluster_finish(cluster *c)
{
    for (uint32_t i = 0; i < c->size; i++) {
        server_kill(c, i);
        server_await_end(c, i);
    }
    network_finish();
    for (uint32_t i = 0; i < c->size; i++) {
        for (server *s = c->servers[i], *next; s; s = next) {
            next = s->predecessor;
            free(s);
        }
    }
}
