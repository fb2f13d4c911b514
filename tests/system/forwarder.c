#include "tests/system/forwarder.h"

#include "tests/support/support.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct flow {
    int from, to;
    recording *record;
} flow;

static void *copy_until_closed(void *arg)
{
    const flow *f = arg;
    uint8_t buffer[1 << 16];
    for (ssize_t len; (len = recv(f->from, buffer, sizeof buffer, 0)) > 0;) {
        if (f->record) {
            size_t kept = min_u64((size_t)len, sizeof f->record->bytes - f->record->len);
            memcpy(f->record->bytes + f->record->len, buffer, kept);
            f->record->len += kept;
        }
        if (!socket_send(f->to, buffer, (size_t)len))
            break;
    }
    shutdown(f->to, SHUT_WR);
    return NULL;
}

static void start_flow(int from, int to, recording *record)
{
    flow *f = scratch_alloc(sizeof *f);
    *f = (flow){from, to, record};
    setsockopt(to, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, copy_until_closed, f) == 0);
}

int forwarder_start(int target_port, recording *record)
{
    int port, listener = socket_listen(&port);
    if (process_fork("the forwarder")) {
        close(listener);
        return port;
    }
    for (;; record = NULL) {
        int client = accept(listener, NULL, NULL), server = socket_connect(target_port);
        start_flow(client, server, record);
        start_flow(server, client, NULL);
    }
}
