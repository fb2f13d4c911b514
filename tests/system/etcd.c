/* The registry's contract, on real etcds and on servers that only pretend to be one. */
#include "server/cluster/etcd.h"

#include "tests/support/support.h"
#include "tests/system/credentials.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static void ignore_sigpipe(void)
{
    signal(SIGPIPE, SIG_IGN);
}

TestSuite(etcd, .timeout = 60, .init = ignore_sigpipe);

static fault err;

#define EXPECT(call, expected)                                                                     \
    do {                                                                                           \
        gkv_status got = (call);                                                                   \
        CHECK_THAT(got == (expected), "%s gave %s: %s", #call, gkv_status_name(got), err.message); \
    } while (0)

typedef struct sighting {
    const char *job;
    int jobs; /* all that were visited */
    char *value;
    size_t len_bytes;
    uint64_t revision;
} sighting;

static void note(void *arg, const char *job, reader value, uint64_t revision)
{
    sighting *s = arg;
    s->jobs++;
    if (strcmp(job, s->job) != 0)
        return;
    s->value = memcpy(scratch_alloc(value.len + 1), value.data, value.len);
    s->len_bytes = value.len;
    s->revision = revision;
}

static sighting look(registry *r, const char *job)
{
    sighting s = {.job = job, .value = ""};
    EXPECT(r->read(r->self, note, &s, &err), GKV_OK);
    return s;
}

static void read_fails(registry *r, gkv_status status, const char *cause)
{
    sighting s = {.job = ""};
    EXPECT(r->read(r->self, note, &s, &err), status);
    CHECK_CONTAINS(err.message, cause);
    CHECK(s.jobs == 0);
}

static gkv_status swap(registry *r, const char *job, uint64_t revision, const char *text)
{
    return r->swap(r->self, job, revision, (reader){(const uint8_t *)text, strlen(text)}, &err);
}

static registry *open_with(etcd_config config)
{
    registry *r = scratch_alloc(sizeof *r);
    EXPECT(etcd_new(r, &config, &err), GKV_OK);
    return r;
}

static registry *open_at(const char *urls)
{
    return open_with((etcd_config){urls, "main"});
}

static const char *url_of(int port)
{
    return scratch_text("http://127.0.0.1:%d", port);
}

Test(etcd, a_swap_needs_the_present_revision)
{
    registry *r = open_at(etcd_start(1, NULL)->url);
    cr_assert_eq(look(r, "job").jobs, 0);
    EXPECT(swap(r, "job", 1, "absent"), GKV_E_BUSY);
    EXPECT(swap(r, "job", 0, "same"), GKV_OK);
    EXPECT(swap(r, "job", 0, "present"), GKV_E_BUSY);
    uint64_t first = look(r, "job").revision;
    EXPECT(swap(r, "job", first, "same"), GKV_OK);
    EXPECT(swap(r, "job", first, "stale"), GKV_E_BUSY);
    sighting s = look(r, "job");
    cr_assert_str_eq(s.value, "same");
    cr_assert_gt(s.revision, first);
    etcd_free(r);
    etcd_free(r);
}

Test(etcd, names_values_and_clusters_stay_apart)
{
    const char *url = etcd_start(1, NULL)->url;
    const char *jobs[] = {"a", "a/", "/", "../b", "\"\\\n %00", "größe😀", scratch_repeat("j", 255)};
    const size_t lengths[] = {0, 1, 2, 3, 4, ETCD_MAX_VALUE_BYTES - 1, ETCD_MAX_VALUE_BYTES};
    const char *clusters[] = {"a", "a0", "a.", "ab", scratch_repeat("c", 255)};
    uint8_t *bytes = scratch_alloc(ETCD_MAX_VALUE_BYTES + 1);
    for (size_t i = 0; i < ETCD_MAX_VALUE_BYTES; i++)
        bytes[i] = (uint8_t)(i * 251);

    for (size_t c = 0; c < 2 * COUNT_OF(clusters); c++) {
        registry *r = open_with((etcd_config){url, clusters[c % COUNT_OF(clusters)]});
        for (size_t j = 0; j < COUNT_OF(jobs); j++) {
            if (c < COUNT_OF(clusters)) {
                EXPECT(r->swap(r->self, jobs[j], 0, (reader){bytes, lengths[j]}, &err), GKV_OK);
                continue;
            }
            sighting s = look(r, jobs[j]);
            cr_assert(s.jobs == COUNT_OF(jobs) && s.revision > 0 && s.len_bytes == lengths[j]);
            cr_assert_arr_eq(s.value, bytes, lengths[j]);
        }
        etcd_free(r);
    }
    registry *r = open_at(url);
    EXPECT(swap(r, scratch_repeat("j", 256), 0, ""), GKV_E_INVALID);
    EXPECT(swap(r, "\xff", 0, ""), GKV_E_INVALID);
    EXPECT(swap(r, "job", 0, scratch_repeat("v", ETCD_MAX_VALUE_BYTES + 1)), GKV_E_INVALID);
}

/* A client of gRPC takes 4 MiB by default, and the gateway is one. */
Test(etcd, a_read_may_be_large)
{
    registry *r = open_at(etcd_start(1, NULL)->url);
    const char *value = scratch_repeat("v", ETCD_MAX_VALUE_BYTES);
    for (int i = 0; i < 270; i++)
        EXPECT(swap(r, scratch_text("%d", i), 0, value), GKV_OK);
    sighting s = {.job = ""};
    AWAIT(r->read(r->self, note, &s, &err) != GKV_E_TIMEOUT); /* on a crowded machine */
    cr_assert_eq(s.jobs, 270, "%s", err.message);
}

Test(etcd, racing_swaps_lose_no_increment)
{
    enum { RACERS = 3, WINS = 15 };
    const char *url = etcd_start(1, NULL)->url;
    process *racers[RACERS];
    atomic_int *ready = scratch_shared(sizeof *ready);
    for (int i = 0; i < RACERS; i++) {
        if ((racers[i] = process_fork("racer")))
            continue;
        registry *r = open_at(url);
        sighting s = look(r, "count");
        ++*ready;
        AWAIT(*ready == RACERS); /* so that at least the first swaps collide */
        for (int wins = 0; wins < WINS; s = look(r, "count")) {
            gkv_status status = swap(r, "count", s.revision, scratch_repeat("+", s.len_bytes + 1));
            CHECK_THAT(status == GKV_OK || status == GKV_E_BUSY, "%s", err.message);
            wins += status == GKV_OK;
        }
        process_exit(0);
    }
    for (int i = 0; i < RACERS; i++)
        process_expect(racers[i], 0);
    cr_assert_eq(look(open_at(url), "count").len_bytes, RACERS * WINS);
}

Test(etcd, a_dead_endpoint_is_passed_over)
{
    const char *dead = url_of(socket_reserve_port()), *other = url_of(socket_reserve_port());
    const char *urls = scratch_text("%s,%s/", dead, etcd_start(1, NULL)->url);
    EXPECT(swap(open_at(urls), "job", 0, "one"), GKV_OK);
    cr_assert_str_eq(look(open_at(urls), "job").value, "one");

    read_fails(open_at(scratch_text("%s,%s", dead, other)), GKV_E_LOST,
               scratch_text("etcd at %s: cannot connect: Connection refused; at %s:", dead, other));
    read_fails(open_at(scratch_text("https%s", dead + strlen("http"))), GKV_E_LOST, "refused");
}

Test(etcd, a_frozen_member_is_left_but_its_swap_is_not_sent_again)
{
    etcd_server *members = etcd_start(3, NULL);
    const char *urls = etcd_urls(members, 3);
    registry *writing = open_at(urls);
    look(writing, "job");
    process_freeze(members[0].process);
    process *reading = process_fork("reader");
    if (!reading) {
        registry *r = open_at(urls);
        look(r, "job");
        uint64_t start_us = clock_now_us();
        look(r, "job");
        CHECK(clock_now_us() - start_us < ETCD_TIMEOUT_US);
        process_exit(0);
    }
    EXPECT(swap(writing, "job", 0, "one"), GKV_E_TIMEOUT);
    CHECK_CONTAINS(err.message, scratch_text("%s: timed out after 2 s", members[0].url));
    EXPECT(swap(writing, "job", 0, "two"), GKV_OK);
    process_expect(reading, 0);
}

Test(etcd, a_restart_fails_no_call)
{
    etcd_server *server = etcd_start(1, NULL);
    registry *reading = open_at(server->url), *writing = open_at(server->url);
    EXPECT(swap(writing, "job", 0, "one"), GKV_OK);
    uint64_t revision = look(reading, "job").revision;
    etcd_restart(server, 1);
    cr_assert_str_eq(look(reading, "job").value, "one");
    EXPECT(swap(writing, "job", revision, "two"), GKV_OK);
}

Test(etcd, tls_checks_both_ends)
{
    tls_files authority = make_authority("authority"), stranger = make_authority("stranger");
    tls_files own = make_certificate(authority, "etcd", "IP:127.0.0.1", 1);
    tls_files client = make_certificate(authority, "client", "DNS:client", 1);
    etcd_server *server = etcd_start(1, &own);
    const char *url = server->url, *by_name = scratch_text("https://localhost:%d", server->port);

    registry *r = open_with((etcd_config){url, "main", client.ca, client.cert, client.key});
    EXPECT(swap(r, "job", 0, "one"), GKV_OK);
    etcd_restart(server, 1);
    cr_assert_str_eq(look(r, "job").value, "one");

    /* TLS writes a long request in pieces, and Nagle's algorithm would hold the last for 40 ms. */
    uint64_t best_us = UINT64_MAX;
    for (int i = 0; i < 40; i++) {
        uint64_t start_us = clock_now_us();
        EXPECT(swap(r, "job", 0, scratch_repeat("v", ETCD_MAX_VALUE_BYTES)), GKV_E_BUSY);
        if (i >= 20) /* a new connection acknowledges at once */
            best_us = min_u64(best_us, clock_now_us() - start_us);
    }
    cr_assert_lt(best_us, 35000);
    etcd_free(r);

    read_fails(open_with((etcd_config){url, "main", stranger.ca, client.cert, client.key}),
               GKV_E_DENIED, "its certificate is not accepted");
    read_fails(open_at(url), GKV_E_DENIED, "its certificate is not accepted");
    read_fails(open_with((etcd_config){by_name, "main", client.ca, client.cert, client.key}),
               GKV_E_DENIED, "hostname mismatch");
    read_fails(open_with((etcd_config){url, "main", client.ca}), GKV_E_DENIED, "certificate");
}

/* Answers each request with the next reply, or hangs up on it for "". Returns its URL. */
static const char *pretend(const char *const *replies)
{
    int port, listener = socket_listen(&port);
    if (process_fork("pretender")) {
        close(listener);
        return url_of(port);
    }
    for (int fd = -1; *replies;) {
        if (fd < 0)
            fd = accept(listener, NULL, NULL);
        char c = 0;
        for (int depth = 0; c != '}' || depth > 0; depth += (c == '{') - (c == '}'))
            if (!socket_receive(fd, &c, 1))
                break;
        if (c == '}' && **replies && socket_send(fd, *replies, strlen(*replies))) {
            replies++;
            continue;
        }
        replies += c == '}';
        close(fd);
        fd = -1;
    }
    process_exit(0);
}

static const char *http(int code, const char *body)
{
    return scratch_text("HTTP/1.1 %d X\r\nContent-Length: %zu\r\n\r\n%s", code, strlen(body), body);
}

static const char *answer(const char *fields)
{
    return http(200, scratch_text("{\"header\":{\"revision\":\"7\"},%s}", fields));
}

#define JOB_A "{\"key\":\"L2dyYWRrdi9tYWluL2E=\",\"mod_revision\":\"7\"}" /* /gradkv/main/a */
#define NOT_UTF8 "{\"key\":\"L2dyYWRrdi9tYWluL/8=\",\"mod_revision\":\"7\"}"

Test(etcd, only_a_read_is_repeated_when_a_kept_connection_breaks)
{
    const char *jobs = answer("\"kvs\":[" JOB_A "," NOT_UTF8 "]");
    registry *r = open_at(pretend(ARGV(jobs, "", jobs, "", answer("\"succeeded\":true"))));
    cr_assert_eq(look(r, "a").revision, 7);
    cr_assert_eq(look(r, "a").jobs, 1);
    EXPECT(swap(r, "a", 7, "one"), GKV_E_LOST);
    CHECK_CONTAINS(err.message, "closed without an answer");
}

Test(etcd, a_bad_reply_is_named_and_visits_nothing)
{
    const struct {
        const char *reply;
        gkv_status status;
        const char *cause;
    } cases[] = {
        {"SSH-2.0\r\n", GKV_E_PROTOCOL, "not HTTP"},
        {http(404, "no such page"), GKV_E_PROTOCOL, "not etcd's JSON: HTTP status 404, 'no such"},
        {http(200, "{}"), GKV_E_PROTOCOL, "not etcd"},
        {http(503, "{\"message\":\"etcdserver: no leader\"}"), GKV_E_LOST, "503: etcdserver: no"},
        {http(403, "{\"message\":\"permission denied\"}"), GKV_E_DENIED, "permission denied"},
        {"HTTP/1.1 200 X\r\nContent-Length: 999999999\r\n\r\n{", GKV_E_PROTOCOL, "longer than"},
        {answer("\"kvs\":[" JOB_A ",{\"key\":\"?\"}]"), GKV_E_PROTOCOL, "malformed 'key'"},
        {answer("\"kvs\":[" JOB_A "],\"more\":true"), GKV_E_MEMORY, "more than 4096"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        registry *r = open_at(pretend(ARGV(cases[i].reply)));
        read_fails(r, cases[i].status, cases[i].cause);
        etcd_free(r);
    }
    EXPECT(swap(open_at(pretend(ARGV(http(200, "{}")))), "job", 0, ""), GKV_E_PROTOCOL);
}

Test(etcd, bad_settings_are_refused)
{
    const char *plain = "http://127.0.0.1:1", *secure = "https://[::1]:1";
    const char *junk = scratch_write("junk", "junk"), *many = plain;
    for (int i = 0; i < ETCD_MAX_ENDPOINTS; i++)
        many = scratch_text("%s,%s", many, plain);
    const struct {
        etcd_config config;
        const char *cause;
    } cases[] = {
        {{plain, "a/b"}, "cannot name a cluster"},
        {{plain, ""}, "cannot name a cluster"},
        {{plain, scratch_repeat("c", 256)}, "cannot name a cluster"},
        {{NULL, "main"}, "not a URL"},
        {{"localhost:1", "main"}, "not a URL"},
        {{"http://localhost", "main"}, "not a URL"},
        {{"http://localhost:65536", "main"}, "not a URL"},
        {{"http://localhost:1/v3", "main"}, "not a URL"},
        {{"http://localhost:1,", "main"}, "not a URL"},
        {{"http://me:word@localhost:1", "main"}, "password"},
        {{many, "main"}, "at most 9"},
        {{plain, "main", junk}, "write https://"},
        {{secure, "main", junk}, "certificate authority"},
        {{secure, "main", NULL, junk}, "without its private key"},
        {{secure, "main", NULL, junk, junk}, "cannot read a PEM certificate"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        registry r;
        EXPECT(etcd_new(&r, &cases[i].config, &err), GKV_E_INVALID);
        CHECK_CONTAINS(err.message, cases[i].cause);
        etcd_free(&r);
    }
}
