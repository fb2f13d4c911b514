#include "tests/support/etcd_server.h"

#include "tests/support/check.h"
#include "tests/support/scratch.h"
#include "tests/support/socket.h"

#include <string.h>

static const char *program(void)
{
    const char *line = RUN_OK(SOURCE_DIR "/deploy/install-deps", "--etcd");
    return scratch_text("%.*s", (int)strcspn(line, "\n"), line);
}

static const char *const *command(const char *path, const char *url, int peer_port,
                                  const char *cluster, const tls_files *tls)
{
    const char *peer_url = scratch_text("http://127.0.0.1:%d", peer_port);
    const char *const argv[] = {
        "env",
        "ETCD_UNSUPPORTED_ARCH=arm64", /* without which 3.4 refuses to run there */
        path,
        scratch_text("--name=etcd-%d", peer_port),
        scratch_text("--data-dir=%s/etcd-%d", scratch_dir(), peer_port),
        scratch_text("--listen-client-urls=%s", url),
        scratch_text("--advertise-client-urls=%s", url),
        scratch_text("--listen-peer-urls=%s", peer_url),
        scratch_text("--initial-advertise-peer-urls=%s", peer_url),
        scratch_text("--initial-cluster=%s", cluster),
        "--heartbeat-interval=20",
        "--election-timeout=200",
        "--unsafe-no-fsync", /* what was written still outlives the process */
        tls ? "--client-cert-auth" : NULL,
        tls ? scratch_text("--trusted-ca-file=%s", tls->ca) : NULL,
        tls ? scratch_text("--cert-file=%s", tls->cert) : NULL,
        tls ? scratch_text("--key-file=%s", tls->key) : NULL,
        NULL,
    };
    return memcpy(scratch_alloc(sizeof argv), (const void *)argv, sizeof argv);
}

etcd_server *etcd_start(int count, const tls_files *tls)
{
    etcd_server *members = scratch_alloc((size_t)count * sizeof *members);
    int *peer_ports = scratch_alloc((size_t)count * sizeof *peer_ports);
    const char *path = program(), *cluster = "";
    for (int i = 0; i < count; i++) {
        int port = peer_ports[i] = socket_reserve_port();
        cluster =
            scratch_text("%s%setcd-%d=http://127.0.0.1:%d", cluster, i ? "," : "", port, port);
    }
    for (int i = 0; i < count; i++) {
        etcd_server *m = &members[i];
        m->port = socket_reserve_port();
        m->url = scratch_text("%s://127.0.0.1:%d", tls ? "https" : "http", m->port);
        m->argv = command(path, m->url, peer_ports[i], cluster, tls);
    }
    etcd_restart(members, count);
    return members;
}

const char *etcd_urls(const etcd_server *members, int count)
{
    const char *urls = members[0].url;
    for (int i = 1; i < count; i++)
        urls = scratch_text("%s,%s", urls, members[i].url);
    return urls;
}

void etcd_restart(etcd_server *members, int count)
{
    for (int i = 0; i < count; i++) {
        if (members[i].process && process_running(members[i].process))
            process_kill(members[i].process);
        members[i].process = process_start(members[i].argv);
    }
    for (int i = 0; i < count; i++)
        process_await_line(members[i].process, "ready to serve client requests");
}
