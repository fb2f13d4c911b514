/* One publication: publishers race and die, servers crash and fill up, and followers that come
 * late, freeze or take slices must only ever hold a whole version. */
#include "tests/sim/census.h"
#include "tests/sim/play.h"
#include "tests/sim/publish/versions.h"
#include "tests/sim/server.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define LIMIT_S 300
#define MOST_EPISODES 6
#define MOST_FOLLOWERS 3
#define MOST_CLIENTS (2 * MOST_EPISODES + MOST_FOLLOWERS + MOST_EPISODES + 4)

typedef struct stage stage;

typedef struct client {
    process process;
    stage *stage;
    fiber *fiber;
    gkv *kv;
} client;

struct stage {
    dice dice;
    cluster cluster;
    versions versions;
    uint32_t latency_us;
    bool troubled; /* a publisher may fail */
    bool over;     /* the last version has been acknowledged: */
    uint32_t last_try;
    client clients[MOST_CLIENTS];
    size_t client_count;
};

static client *cast(stage *s, const char *role, void *(*body)(void *))
{
    REQUIRE(s->client_count < MOST_CLIENTS, "too many clients");
    client *c = &s->clients[s->client_count];
    *c = (client){.stage = s};
    snprintf(c->process.name, sizeof c->process.name, "%s%zu", role, s->client_count++);
    c->fiber = fiber_start(&c->process, body, c);
    return c;
}

static bool is_killed(void *arg)
{
    return ((const client *)arg)->process.killed;
}

static bool client_open(client *c)
{
    gkv_hooks hooks = {sizeof hooks, c, play_log, is_killed};
    while (!c->process.killed && play_open(&c->kv, &c->process, c->stage->cluster.size, 4,
                                           "role=observer", hooks) != GKV_OK)
        fiber_sleep(c->stage->latency_us);
    return c->kv != NULL;
}

/* ---- Publishers ---- */

static gkv_status publish(client *c, const tensor_set *set, uint64_t *number)
{
    dice *d = &c->stage->dice;
    gkv_request *r = NULL;
    gkv_status status =
        gkv_publish(c->kv, "p", set->tensors, set->count, &set->try, sizeof set->try,
                    one_in(d, 6) ? GKV_ONCE : 0, number, one_in(d, 2) ? &r : NULL);
    while (r && (status = gkv_wait(r, -1)) == GKV_E_INTERRUPTED && gkv_wait(r, 0) == GKV_E_PENDING)
        fiber_sleep(c->stage->latency_us);
    if (r && status == GKV_OK)
        *number = gkv_request_result(r, 0)->version;
    gkv_request_free(r);
    return status;
}

static void publish_next(client *c)
{
    stage *s = c->stage;
    tensor_set set;
    uint64_t number, before = s->versions.acknowledged;
    versions_make_next(&s->versions, &set);
    sim_say("CALL: publish try %u", set.try);
    gkv_status status = publish(c, &set, &number);
    tensor_set_fini(&set);
    census_note("a publisher gets", gkv_status_name(status));
    if (status == GKV_OK) {
        REQUIRE(number > before || s->versions.forgetful, "version %" PRIu64 " comes again",
                number);
        versions_acknowledge(&s->versions, set.try, number);
        s->last_try = set.try;
        return;
    }
    sim_say("%s: %s", gkv_status_name(status), gkv_error());
    REQUIRE(s->troubled && status != GKV_E_PROTOCOL && status != GKV_E_DATA, "nothing explains %s",
            gkv_error());
}

static void *publisher_main(void *arg)
{
    client *c = arg;
    if (!client_open(c))
        return NULL;
    for (uint32_t left = between(&c->stage->dice, 1, 5); left > 0 && !c->process.killed; left--)
        publish_next(c);
    gkv_close(c->kv);
    return NULL;
}

/* ---- Followers ---- */

typedef struct following {
    gkv_follower *follower;
    gkv_slice slice;
    bool slices;
    uint64_t history, version;
    uint32_t try;
} following;

/* What was acknowledged before a fetch began, it gets at least. */
static gkv_status fetch_next(client *c, following *f, double timeout_s)
{
    versions *v = &c->stage->versions;
    uint64_t least = v->forgetful ? 0 : v->acknowledged;
    const gkv_fetched *got;
    gkv_status status = gkv_follower_fetch(f->follower, timeout_s, &got);
    if (status == GKV_E_PENDING)
        return status;
    REQUIRE(status == GKV_OK, "a follower gets %s", gkv_error());
    REQUIRE(got->version >= least, "version %" PRIu64 " has been lost", least);
    REQUIRE(got->history == f->history ? got->version > f->version : !f->history || v->forgetful,
            "a follower goes back from version %" PRIu64, f->version);
    versions_judge(v, f->follower, got, f->slices ? &f->slice : NULL);
    f->history = got->history;
    f->version = got->version;
    memcpy(&f->try, got->note, sizeof f->try);
    return GKV_OK;
}

static void begin_following(client *c, following *f)
{
    dice *d = &c->stage->dice;
    uint64_t len = c->stage->versions.lens[0], start = below(d, len - 1);
    *f = (following){
        NULL, {FIRST_TENSOR, 0, start, start + 1 + below(d, len - start)}, one_in(d, 3)};
    REQUIRE(client_open(c) &&
                gkv_follow(c->kv, "p", &f->slice, f->slices, 0, &f->follower) == GKV_OK,
            "it cannot follow: %s", gkv_error());
}

static void *follower_main(void *arg)
{
    client *c = arg;
    stage *s = c->stage;
    following f;
    begin_following(c, &f);
    while (!(s->over && f.try == s->last_try)) {
        fetch_next(c, &f, one_in(&s->dice, 4) ? 0 : 0.5);
        fiber_sleep(any_scale(&s->dice, 8, 64 * s->latency_us));
    }
    gkv_close(c->kv);
    return NULL;
}

/* Comes when all is quiet, and so must find what has been acknowledged. */
static void *auditor_main(void *arg)
{
    client *c = arg;
    following f;
    begin_following(c, &f);
    REQUIRE(fetch_next(c, &f, 0) == GKV_OK, "an auditor gets %s", gkv_error());
    gkv_close(c->kv);
    return NULL;
}

/* ---- Mishaps ---- */

static void note(const char *what)
{
    play_note_mishap("publication", NULL, what);
}

static void strike(stage *s, client *publisher)
{
    dice *d = &s->dice;
    uint32_t server = below(d, s->cluster.size), choice = below(d, 8);
    s->troubled |= choice > 0;
    if (choice == 0) {
        note("a follower freezes, which is nothing to a publisher");
        play_freeze(&s->clients[0].process, d);
    } else if (choice == 1) {
        note("a publisher freezes");
        play_freeze(&publisher->process, d);
    } else if (choice == 2) {
        note("a publisher is killed");
        process_kill(&publisher->process);
    } else if (choice == 3) {
        note("a neighbour fills a server's memory");
        server_fill_memory(&s->cluster, server, any_scale(d, 1, 256 * KIB) - 1);
    } else if (choice == 4) {
        note("a server stops");
        server_stop(&s->cluster, server);
    } else {
        note("servers crash");
        for (uint32_t i = 0; i < s->cluster.size; i++)
            if (i == server || one_in(d, 2))
                server_kill(&s->cluster, i);
        if (one_in(d, 4))
            server_process(&s->cluster, server)->calendar_skew_s -= any_scale(d, 1, 1000000);
    }
}

static void start_servers(stage *s)
{
    for (uint32_t i = 0; i < s->cluster.size; i++) {
        if (s->cluster.servers[i] && server_process(&s->cluster, i)->killed)
            server_await_end(&s->cluster, i);
        server_start(&s->cluster, i);
    }
}

static void play_episode(stage *s)
{
    dice *d = &s->dice;
    client *first = cast(s, "pub", publisher_main), *rival = NULL;
    s->troubled = one_in(d, 4);
    if (s->troubled) {
        note("two publishers race");
        rival = cast(s, "pub", publisher_main);
    }
    for (int n = 0; n < 2 && !one_in(d, 3); n++) {
        fiber_sleep(any_scale(d, 8, 128 * s->latency_us));
        strike(s, first);
        start_servers(s);
    }
    fiber_join(first->fiber);
    if (rival)
        fiber_join(rival->fiber);
    fiber_sleep(s->troubled ? 2 * TIMEOUT_US : 0); /* for what the dead have left behind */
    servers_free_memory(&s->cluster);
    if (s->versions.acknowledged && !s->versions.forgetful)
        fiber_join(cast(s, "audit", auditor_main)->fiber);
}

static void *remover_main(void *arg)
{
    client *c = arg;
    REQUIRE(client_open(c) && gkv_unpublish(c->kv, "p") == GKV_OK, "%s", gkv_error());
    gkv_close(c->kv);
    REQUIRE(servers_reserved_bytes(&c->stage->cluster) == 0,
            "a publication that is gone still reserves memory");
    return NULL;
}

static void *stage_main(void *arg)
{
    stage *s = arg;
    start_servers(s);
    cast(s, "eye", follower_main);
    for (uint32_t left = between(&s->dice, 2, MOST_EPISODES); left > 0; left--) {
        if (left < MOST_FOLLOWERS && one_in(&s->dice, 2))
            cast(s, "eye", follower_main);
        play_episode(s);
    }
    s->troubled = false;
    fiber_join(cast(s, "pub", publisher_main)->fiber);
    s->over = true;
    for (size_t i = 0; i < s->client_count; i++)
        fiber_join(s->clients[i].fiber);
    fiber_join(cast(s, "rm", remover_main)->fiber);
    cluster_finish(&s->cluster);
    return NULL;
}

void simulate_publication(uint64_t seed)
{
    static stage s;
    memset(&s, 0, sizeof s);
    dice *d = &s.dice;
    *d = dice_for(seed, 4);
    s.cluster = (cluster){between(d, 1, MAX_SIM_SERVERS), !one_in(d, 5), d};
    for (uint32_t i = 0; i < s.cluster.size; i++)
        s.cluster.lanes[i] = between(d, 1, MAX_SIM_LANES);
    versions_init(&s.versions, d, !s.cluster.durable);
    s.latency_us = any_scale(d, 16, 2000);
    census_note("mode", "a publication");
    weather typical = {s.latency_us, any_scale(d, 64, 10000)};
    play_run(seed, typical, any_scale(d, 4, 1000), LIMIT_S, stage_main, &s);
}
