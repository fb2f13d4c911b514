/* Dialling, accepting and streams, over real sockets, with the acceptor on a thread. */
#include "net/acceptor.h"
#include "net/dial.h"
#include "tests/support/support.h"
#include "tests/system/credentials.h"

#include <event2/event.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <unistd.h>

#define HERE "IP:127.0.0.1,DNS:localhost"

static struct {
    struct event_base *base;
    acceptor *acceptor;
    address address;
    pthread_t thread;
    atomic_bool stop;
    arrival last; /* welcomed, and sent one byte */
    atomic_int arrivals;
} server = {.last.stream.fd = -1};

static stream client = {.fd = -1};
static fault err;

static void on_arrival(void *arg, arrival *who)
{
    (void)arg;
    fault why;
    if (who->greeting.lane == 9) {
        fault_format(&why, GKV_E_INVALID, "there is no lane 9");
        acceptor_refuse(&who->stream, &why);
        return;
    }
    welcome answer = {.version = who->greeting.version, .lanes = 3, .server_id = 77};
    CHECK(acceptor_welcome(who, answer, &why) == GKV_OK);
    stream_write(&who->stream, &(struct iovec){"!", 1}, 1, &why);
    stream_close(&server.last.stream);
    server.last = *who;
    server.arrivals++;
}

static void *serve(void *arg)
{
    while (!server.stop) {
        event_base_loopexit(server.base, &(struct timeval){.tv_usec = 10000});
        event_base_dispatch(server.base);
    }
    return arg;
}

static void start_with(tls_files files, acceptor_config config)
{
    CHECK_THAT(tls_context_new(&config.security, &files, &err) == GKV_OK, "%s", err.message);
    strcpy(config.listen.host, "127.0.0.1");
    config.arrived = on_arrival;
    server.base = event_base_new();
    CHECK(acceptor_new(&server.acceptor, server.base, &config, &err) == GKV_OK);
    tls_context_unref(config.security);
    server.address = acceptor_address(server.acceptor);
    pthread_create(&server.thread, NULL, serve, NULL);
}

static void start(tls_files files)
{
    start_with(files, (acceptor_config){0});
}

static void stop(void)
{
    stream_close(&client);
    if (!server.base)
        return;
    server.stop = true;
    pthread_join(server.thread, NULL);
    stream_close(&server.last.stream);
    acceptor_free(server.acceptor);
    event_base_free(server.base);
}

TestSuite(net, .timeout = 60, .fini = stop);

static const hello greeting = {WIRE_VERSION, 2, 5000000, {"wörker", "node7", 4121}};

static gkv_status dial_with(tls_files files, dial_config config, hello said)
{
    CHECK_THAT(tls_context_new(&config.security, &files, &err) == GKV_OK, "%s", err.message);
    if (!config.deadline_us)
        config.deadline_us = UINT64_MAX;
    stream_close(&client);
    int before = server.arrivals;
    welcome answer;
    dialled got = {0};
    gkv_status status = dial(&server.address, &said, &config, &got, &err);
    client = got.stream;
    answer = got.answer;
    tls_context_unref(config.security);
    if (status == GKV_OK) {
        CHECK(answer.version == WIRE_VERSION && answer.lanes == 3 && answer.server_id == 77);
        AWAIT(server.arrivals > before);
    }
    return status;
}

static void expect_welcome(tls_files files)
{
    CHECK_THAT(dial_with(files, (dial_config){0}, greeting) == GKV_OK, "%s", err.message);
}

static void expect_denial(tls_files files, const char *message)
{
    CHECK_THAT(dial_with(files, (dial_config){0}, greeting) == GKV_E_DENIED, "%s", err.message);
    CHECK_CONTAINS(err.message, message);
    CHECK_CONTAINS(err.message, address_format(&server.address).text);
}

static tls_files keys(const char *text)
{
    return (tls_files){.key_file = scratch_write("keys", text)};
}

static const tls_files plain;

Test(net, hello_arrives_whole)
{
    start(plain);
    expect_welcome(plain);
    const hello *got = &server.last.greeting;
    cr_assert(got->lane == 2 && got->timeout_us == 5000000 && got->who.pid == 4121);
    cr_assert_str_eq(got->who.name, "wörker");
    cr_assert_str_eq(got->who.host, "node7");
    cr_assert_eq(server.last.rights.role, GRANT_ADMIN);
    cr_assert_eq(server.last.peer.port, address_local(client.fd).port);
}

Test(net, versions_are_negotiated_and_refusals_keep_their_status)
{
    start(plain);
    cr_assert_eq(dial_with(plain, (dial_config){0}, (hello){99, 0, 5000000}), GKV_OK);
    cr_assert_eq(dial_with(plain, (dial_config){0}, (hello){.version = 0}), GKV_E_UNSUPPORTED);
    CHECK_CONTAINS(err.message, "version 0");
    cr_assert_eq(dial_with(plain, (dial_config){0}, (hello){1, 9, 5000000}), GKV_E_INVALID);
    CHECK_CONTAINS(err.message, "there is no lane 9");
}

Test(net, key_gives_its_rights_and_others_are_refused)
{
    start(keys("ops " SECRET_A " admin *\nteam " SECRET_B " read vision-*\n"));
    expect_welcome(keys("team " SECRET_B " admin *\n"));
    cr_assert_eq(server.last.rights.role, GRANT_READ);
    cr_assert_str_eq(server.last.rights.jobs, "vision-*");
    cr_assert_str_eq(server.last.rights.name, "team");

    expect_denial(plain, "the server requires TLS: give key_file");
    expect_denial(keys("ops " SECRET_B " admin *\n"), "key 'ops': it has another secret");
    expect_denial(keys("dev " SECRET_A " admin *\n"), "key 'dev': it has none of that name");
    expect_denial((tls_files){.ca = make_authority("ca").ca}, "requires a key: give key_file");
}

Test(net, tls_client_is_told_of_a_plain_server)
{
    start(plain);
    expect_denial(keys("ops " SECRET_A " admin *\n"), "the server does not use TLS");
}

Test(net, certificate_does_not_stand_in_for_the_key)
{
    tls_files certificate = make_certificate(make_authority("ca"), "server", HERE, 1);
    start(certificate);
    certificate.key_file = keys("ops " SECRET_A " admin *\n").key_file;
    expect_denial(certificate, "has a certificate, but not the key 'ops'");
}

Test(net, server_with_keys_and_a_certificate_still_wants_a_key)
{
    tls_files files = make_certificate(make_authority("ca"), "server", HERE, 1);
    const char *ca = files.ca;
    files.ca = NULL;
    files.key_file = keys("ops " SECRET_A " admin *\n").key_file;
    start(files);
    expect_welcome((tls_files){.key_file = files.key_file});
    expect_denial((tls_files){.ca = ca}, "requires a key");
    expect_denial(keys("ops " SECRET_B " admin *\n"), "it has another secret");
}

Test(net, client_certificates_are_checked_and_get_their_line)
{
    tls_files ca = make_authority("ca"), files = make_certificate(ca, "server", HERE, 1);
    files.key_file = keys("node-* certificate write vision\nops " SECRET_A " admin *\n").key_file;
    start(files);
    expect_welcome(make_certificate(ca, "node-7", HERE, 1));
    cr_assert_eq(server.last.rights.role, GRANT_WRITE);
    cr_assert_str_eq(server.last.rights.jobs, "vision");
    cr_assert_str_eq(server.last.rights.name, "node-7");
    expect_welcome(keys("ops " SECRET_A " admin *\n"));

    expect_denial(make_certificate(ca, "guest", HERE, 1), "no line for the certificate 'guest'");
    expect_denial(make_certificate(ca, "node-8", HERE, -1), "certificate expired");
    tls_files foreign = make_certificate(make_authority("other"), "node-9", HERE, 1);
    expect_denial(foreign, "the server's certificate is not valid");
    foreign.ca = ca.ca;
    expect_denial(foreign, "does not accept our certificate");
}

Test(net, host_name_is_checked_unless_switched_off)
{
    tls_files files = make_certificate(make_authority("ca"), "server", "DNS:node.invalid", 1);
    start(files);
    expect_denial(files, "IP address mismatch");
    strcpy(server.address.host, "localhost");
    expect_denial(files, "hostname mismatch");
    cr_assert_eq(dial_with(files, (dial_config){.any_host_name = true}, greeting), GKV_OK);
    files.cert = files.key = NULL;
    cr_assert_eq(dial_with(files, (dial_config){.any_host_name = true}, greeting), GKV_E_DENIED);
    CHECK_CONTAINS(err.message, "requires a client certificate");
}

Test(net, expired_server_certificate_is_refused)
{
    tls_files ca = make_authority("ca");
    start(make_certificate(ca, "server", HERE, -1));
    expect_denial(make_certificate(ca, "client", HERE, 1), "certificate has expired");
}

static void await_first_byte(void)
{
    char byte = 0;
    cr_assert_eq(poll(&(struct pollfd){client.fd, POLLIN, 0}, 1, PATIENCE_S * 1000), 1);
    cr_assert_eq(stream_read(&client, &(struct iovec){&byte, 1}, 1, &err), 1);
    cr_assert_eq(byte, '!');
}

/* Sends a pattern in pieces of up to `longest`, reading only what the socket's readiness shows. */
static void pump(size_t total, size_t longest)
{
    uint8_t *sent = scratch_alloc(total), *got = scratch_alloc(total);
    for (size_t i = 0; i < total; i++)
        sent[i] = (uint8_t)(i * 2654435761U >> 13);
    unsigned seed = 1;
    stream *receiver = &server.last.stream;
    for (size_t out = 0, in = 0; in < total;) {
        ssize_t done = 1;
        for (int i = 0; i < 200 && out < total && done > 0; i++) {
            size_t len = min_u64(total - out, 1 + (size_t)rand_r(&seed) % longest), cut = len % 50;
            struct iovec pieces[] = {{sent + out, cut}, {NULL, 0}, {sent + out + cut, len - cut}};
            done = stream_write(&client, pieces, 3, &err);
            CHECK(done != STREAM_CLOSED);
            out += done > 0 ? (size_t)done : 0;
        }
        CHECK(stream_flush(&client, &err) != STREAM_CLOSED);
        bool filled = poll(&(struct pollfd){receiver->fd, POLLIN, 0}, 1, 1) == 1;
        while (filled && in < total) {
            size_t len = min_u64(total - in, 1 + (size_t)rand_r(&seed) % longest), cut = len / 3;
            struct iovec pieces[] = {{got + in, cut}, {got + in + cut, len - cut}};
            done = stream_read(receiver, pieces, 2, &err);
            CHECK_THAT(done != STREAM_CLOSED, "%s", err.message);
            in += done > 0 ? (size_t)done : 0;
            filled = done == (ssize_t)len;
        }
    }
    CHECK(memcmp(sent, got, total) == 0);
}

static void check_stream(tls_files files)
{
    start(files);
    expect_welcome(files);
    await_first_byte();
    pump(24 * MIB, 300000);
    pump(140000, 3); /* enough records to change the traffic key */

    stream_close(&server.last.stream);
    AWAIT(stream_write(&client, &(struct iovec){"x", 1}, 1, &err) == STREAM_CLOSED);
    cr_assert_eq(stream_write(&client, &(struct iovec){"x", 1}, 1, &err), STREAM_CLOSED);
    cr_assert_eq(stream_read(&client, &(struct iovec){&(char){0}, 1}, 1, &err), STREAM_CLOSED);
    cr_assert_eq(err.status, GKV_E_LOST);
}

Test(net, plain_stream_keeps_its_contract)
{
    check_stream(plain);
}

Test(net, tls_stream_keeps_its_contract)
{
    check_stream(keys("ops " SECRET_A " admin *\n"));
}

static bool on_third_asking(void *count)
{
    return ++*(int *)count == 3;
}

Test(net, dial_gives_up_as_told_when_nobody_listens)
{
    server.address = (address){"127.0.0.1", (uint16_t)socket_reserve_port()};
    cr_assert_eq(dial_with(plain, (dial_config){.once = true}, greeting), GKV_E_LOST);
    dial_config soon = {.deadline_us = clock_now_us() + 50000};
    cr_assert_eq(dial_with(plain, soon, greeting), GKV_E_TIMEOUT);
    CHECK_CONTAINS(err.message, "Connection refused");
    dial_config impatient = {.give_up = on_third_asking, .arg = &(int){0}};
    cr_assert_eq(dial_with(plain, impatient, greeting), GKV_E_INTERRUPTED);
}

static bool start_server_late(void *arg)
{
    (void)arg;
    if (!server.base)
        start_with(plain, (acceptor_config){.listen.port = server.address.port});
    return false;
}

Test(net, dial_waits_for_a_late_server)
{
    server.address = (address){"127.0.0.1", (uint16_t)socket_reserve_port()};
    cr_assert_eq(dial_with(plain, (dial_config){.give_up = start_server_late}, greeting), GKV_OK);
}

static void *drop_then_answer_http(void *listener)
{
    close(accept(*(int *)listener, NULL, NULL));
    int fd = accept(*(int *)listener, NULL, NULL);
    socket_send(fd, "HTTP/1.1 400 Bad Request\r\n\r\n", 28);
    socket_await_close(fd);
    return NULL;
}

Test(net, dial_retries_a_drop_but_not_another_protocol)
{
    int port, listener = socket_listen(&port);
    server.address = (address){"127.0.0.1", (uint16_t)port};
    tls_files ways[] = {plain, keys("ops " SECRET_A " admin *\n")};
    for (size_t i = 0; i < COUNT_OF(ways); i++) {
        pthread_t thread;
        pthread_create(&thread, NULL, drop_then_answer_http, &listener);
        cr_assert_eq(dial_with(ways[i], (dial_config){0}, greeting), GKV_E_PROTOCOL);
        CHECK_CONTAINS(err.message, "the gradkv protocol");
        pthread_join(thread, NULL);
    }
    dial_config soon = {.deadline_us = clock_now_us() + 150000};
    cr_assert_eq(dial_with(plain, soon, greeting), GKV_E_TIMEOUT);
    CHECK_CONTAINS(err.message, "does not answer");
}

Test(net, garbage_and_silence_cost_only_their_connection)
{
    start_with(plain, (acceptor_config){.handshake_timeout_us = 300000});
    static const char *const inputs[] = {"", "GET / HTTP/1.1\r\n", "gradkv\r\n\1\xff\xff\xff\xff",
                                         "gradkv\r\n\1"};
    for (size_t i = 0; i < COUNT_OF(inputs); i++) {
        int fd = socket_connect(server.address.port);
        socket_send(fd, inputs[i], strlen(inputs[i]));
        socket_await_close(fd);
    }
    expect_welcome(plain);
}

Test(net, idle_connections_at_the_cap_give_way)
{
    start_with(plain, (acceptor_config){.max_pending = 2, .handshake_timeout_us = 3600000000});
    int oldest = socket_connect(server.address.port);
    socket_connect(server.address.port);
    expect_welcome(plain);
    socket_await_close(oldest);
}

Test(net, stampede_beyond_the_cap_all_gets_in)
{
    start_with(plain, (acceptor_config){.max_pending = 16});
    uint8_t bytes[GREETING_MAX_BYTES];
    writer w = WRITER_ON(bytes);
    hello_encode(&w, &greeting);
    for (int i = 0; i < 600; i++)
        socket_send(socket_connect(server.address.port), w.data, w.len);
    AWAIT(server.arrivals == 600);
}

Test(net, listening_beyond_loopback_needs_authentication)
{
    acceptor_config config = {.listen = {"0.0.0.0", 7411}, .remedy = "give a key"};
    cr_assert_eq(acceptor_check(&config, &err), GKV_E_DENIED);
    cr_assert_str_eq(err.message,
                     "cannot listen on 0.0.0.0:7411 without authentication: give a key");

    tls_files files = make_certificate(make_authority("ca"), "server", HERE, 1);
    for (int with_ca = 1; with_ca >= 0; with_ca--, files.ca = NULL) {
        cr_assert_eq(tls_context_new(&config.security, &files, &err), GKV_OK);
        cr_assert_eq(acceptor_check(&config, &err), with_ca ? GKV_OK : GKV_E_DENIED);
        tls_context_unref(config.security);
    }
    config.security = NULL;
    config.insecure = true;
    cr_assert_eq(acceptor_check(&config, &err), GKV_OK);
}

Test(net, bad_credential_files_are_named)
{
    tls_files ca = make_authority("ca"), good = make_certificate(ca, "server", HERE, 1);
    const char *locked = scratch_path("locked.key");
    (void)RUN_OK("openssl", "pkey", "-in", good.key, "-aes128", "-passout", "pass:test", "-out",
                 locked);
    const struct {
        tls_files files;
        const char *message;
    } cases[] = {
        {{.cert = good.cert}, "without its private key"},
        {{.cert = good.cert, .key = ca.key}, "is not that of the certificate"},
        {{.cert = good.cert, .key = locked}, "has a password"},
        {{.cert = good.key, .key = good.key}, "cannot read a PEM certificate"},
        {{.ca = scratch_path("absent")}, "absent: No such file"},
        {keys("node certificate read *\n"), "need a TLS certificate"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        tls_context *c;
        cr_assert_eq(tls_context_new(&c, &cases[i].files, &err), GKV_E_INVALID);
        CHECK_CONTAINS(err.message, cases[i].message);
    }
}
