/* Authentication and rights, between the library and the daemon and between allreduce ranks. */
#include "tests/system/credentials.h"
#include "tests/system/workers.h"

#include <signal.h>

#define SECRET_C "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"
#define OPS "ops " SECRET_A " admin *\n"
#define TEAM "team " SECRET_B " write vision-*\n"
#define VIEWER "viewer " SECRET_C " read *\n"

TestSuite(security, .timeout = 90);

static const char *with_key(const char *line, const char *options)
{
    return scratch_text("key_file=%s %s", scratch_write("client.key", line), options);
}

static const char *with_certificate(tls_files files, const char *options)
{
    return scratch_text("tls_ca=%s tls_cert=%s tls_key=%s %s", files.ca, files.cert, files.key,
                        options);
}

static void check_no_secret(const char *text)
{
    CHECK(!strstr(text, "00112233") && !strstr(text, "ffeeddcc") && !strstr(text, "01234567"));
}

static void refused(const char *options, const char *message)
{
    gkv *kv;
    CHECK_STATUS(gkv_open(&kv, options), GKV_E_DENIED);
    CHECK_CONTAINS(gkv_error(), message);
    check_no_secret(gkv_error());
}

static process *serve(const char *const *flags)
{
    test_daemon daemon = daemon_start(flags);
    use_daemon(daemon);
    return daemon.process;
}

static process *serve_keys(const char *lines)
{
    return serve(ARGV("--threads", "2", "--log", "debug", "--keys", scratch_write("keys", lines)));
}

Test(security, only_the_right_key_gets_in)
{
    process *daemon = serve_keys(OPS TEAM);
    refused(NULL, "the server requires TLS: give key_file");
    refused(with_key("ops " SECRET_B " admin *\n", ""), "key 'ops': it has another secret");
    refused(with_key(VIEWER, ""), "key 'viewer': it has none of that name");
    ranks_run(3, sum_over_three_ranks, (void *)with_key(OPS, ""));

    process_await_line(daemon, "it has the wrong secret for key 'ops'");
    process_await_line(daemon, "its key 'viewer' is unknown here");
    CHECK_CONTAINS(process_err(daemon), "TLS 1.3 with pre-shared keys");
    check_no_secret(process_err(daemon));
}

Test(security, keygen_makes_a_file_for_both_ends)
{
    const char *line = RUN_OK(GRADKV, "keygen");
    serve_keys(line);
    CHECK_OK(gkv_close(must_open(with_key(line, ""))));
}

Test(security, client_with_a_key_refuses_a_plain_server)
{
    serve(NULL);
    refused(with_key(OPS, ""), "the server does not use TLS");
}

Test(security, certificates_are_checked_both_ways)
{
    tls_files ca = make_authority("ca"), own = make_certificate(ca, "server", "IP:127.0.0.1", 1);
    test_daemon daemon =
        daemon_start(ARGV("--tls-cert", own.cert, "--tls-key", own.key, "--tls-ca", own.ca));
    use_daemon(daemon);
    tls_files good = make_certificate(ca, "worker", "DNS:worker.invalid", 1);
    ranks_run(3, sum_over_three_ranks, (void *)with_certificate(good, ""));

    refused(with_certificate(good, scratch_text("servers=localhost:%d", daemon.port)),
            "hostname mismatch");
    refused(with_certificate(make_certificate(ca, "old", "DNS:old.invalid", -1), ""), "expired");
    tls_files foreign = make_certificate(make_authority("other"), "stranger", "DNS:a.invalid", 1);
    foreign.ca = ca.ca;
    refused(with_certificate(foreign, ""), "does not accept our certificate");
    refused(scratch_text("tls_ca=%s", ca.ca), "requires a client certificate");
    refused(with_key(OPS, ""), "has a certificate, but not the key 'ops'");
}

Test(security, roles_and_job_patterns_hold)
{
    serve_keys(OPS TEAM VIEWER);
    float x = 7, y = 8;
    const char *const owners[][2] = {{TEAM, "job=vision-1"}, {OPS, "job=speech"}};
    for (size_t i = 0; i < COUNT_OF(owners); i++) {
        gkv *kv = must_open(with_key(owners[i][0], owners[i][1]));
        CHECK_OK(gkv_init(kv, "w", GKV_F32(&x, 1), NULL));
        CHECK_OK(gkv_close(kv));
    }

    /* The server's file decides, whatever the client's own says. */
    refused(with_key("team " SECRET_B " admin *\n", "job=speech"), "speech");
    refused(with_key(VIEWER, "job=vision-1"), "viewer");

    gkv *kv = must_open(with_key(VIEWER, "role=observer job=vision-1"));
    CHECK_STATUS(gkv_set(kv, "w", GKV_F32(&y, 1)), GKV_E_DENIED);
    CHECK_CONTAINS(gkv_error(), "viewer");
    CHECK_STATUS(gkv_delete(kv, "w"), GKV_E_DENIED);
    CHECK_OK(gkv_pull(kv, "w", GKV_F32(&y, 1)));
    CHECK(y == 7);
    CHECK_OK(gkv_close(kv));

    gkv_list *jobs;
    kv = must_open(with_key(TEAM, "role=observer job=vision-1"));
    CHECK_OK(gkv_jobs(kv, &jobs));
    CHECK(gkv_list_count(jobs) == 1);
    gkv_list_free(jobs);
    CHECK_STATUS(gkv_drop(kv), GKV_E_DENIED);
    CHECK_OK(gkv_close(kv));

    gkv_status status = gkv_open(&kv, with_key(TEAM, "role=observer job=speech"));
    if (status == GKV_OK) {
        status = gkv_pull(kv, "w", GKV_F32(&y, 1));
        gkv_close(kv);
    }
    CHECK_STATUS(status, GKV_E_DENIED);
    kv = must_open(with_key(OPS, "role=observer job=vision-1"));
    CHECK_OK(gkv_drop(kv));
    CHECK_OK(gkv_close(kv));
}

Test(security, reload_changes_keys_and_a_bad_file_does_not)
{
    process *daemon = serve_keys(OPS);
    gkv *earlier = must_open(with_key(OPS, "job=earlier"));
    scratch_write("keys", TEAM);
    process_signal(daemon, SIGHUP);
    process_await_line(daemon, "reloaded");
    refused(with_key(OPS, ""), "it has none of that name");

    scratch_write("keys", OPS "broken\n");
    process_signal(daemon, SIGHUP);
    CHECK_CONTAINS(process_await_line(daemon, "keeping the old keys"), "line 2");
    refused(with_key(OPS, ""), "it has none of that name");
    CHECK_OK(gkv_close(must_open(with_key(TEAM, "job=vision-2"))));
    CHECK_OK(gkv_barrier(earlier));
    CHECK_OK(gkv_close(earlier));
}

Test(security, reload_renews_the_certificate)
{
    tls_files ca = make_authority("ca"), own = make_certificate(ca, "server", "IP:127.0.0.1", -1);
    process *daemon = serve(ARGV("--tls-cert", own.cert, "--tls-key", own.key));
    const char *trusting = scratch_text("tls_ca=%s", ca.ca);
    refused(trusting, "certificate has expired");
    make_certificate(ca, "server", "IP:127.0.0.1", 1);
    process_signal(daemon, SIGHUP);
    process_await_line(daemon, "reloaded");
    CHECK_OK(gkv_close(must_open(trusting)));
}

Test(security, daemon_stays_on_loopback_unless_secured)
{
    process *p = RUN(GRADKVD, "--listen", "0.0.0.0:0");
    cr_assert_eq(p->status, 1);
    CHECK_CONTAINS(p->err, "cannot listen on 0.0.0.0:0 without authentication: give --keys (see "
                           "gradkv keygen) or --insecure");
    const char *keys = scratch_write("keys", OPS);
    cr_assert_eq(RUN(GRADKVD, "--check", "--listen", "[::]:0")->status, 1);
    cr_assert_eq(RUN(GRADKVD, "--check", "--listen", "[::]:0", "--keys", keys)->status, 0);
    cr_assert_eq(RUN(GRADKVD, "--check", "--listen", "[::]:0", "--insecure")->status, 0);
    CHECK_CONTAINS(RUN(GRADKVD, "--check", "--keys", keys, "--metrics", "0.0.0.0:0")->err,
                   "--public-metrics");
}

Test(security, allreduce_root_stays_on_loopback_unless_secured)
{
    gkv *kv;
    CHECK(gkv_open(&kv, scratch_text("root=0.0.0.0:%d rank=0 size=2 connect_timeout=1s",
                                     socket_reserve_port())) != GKV_OK);
    CHECK_CONTAINS(gkv_error(), "without authentication");
}

Test(security, allreduce_ranks_use_a_key)
{
    use_servers(0);
    const char *options = with_key(OPS, "");
    process *ranks[4] = {rank_start(0, 3, sum_over_three_ranks, (void *)options)};
    refused("rank=1 size=3", "requires TLS");
    refused(scratch_text("rank=1 size=3 key_file=%s",
                         scratch_write("wrong.key", "ops " SECRET_B " admin *\n")),
            "it has another secret");
    for (int rank = 1; rank < 3; rank++)
        ranks[rank] = rank_start(rank, 3, sum_over_three_ranks, (void *)options);
    ranks_join(ranks);
}

Test(security, allreduce_ranks_use_certificates_and_only_the_root_is_named)
{
    tls_files ca = make_authority("ca");
    setenv("GRADKV_ROOT", scratch_text("localhost:%d", socket_reserve_port()), 1);
    process *ranks[4] = {0};
    for (int rank = 0; rank < 3; rank++) {
        tls_files own = make_certificate(ca, scratch_text("rank%d", rank),
                                         rank == 0 ? "DNS:localhost" : "DNS:node.invalid", 1);
        ranks[rank] = rank_start(rank, 3, sum_over_three_ranks, (void *)with_certificate(own, ""));
    }
    ranks_join(ranks);
}
