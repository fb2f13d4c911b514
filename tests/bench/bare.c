/* The bare-socket baseline: the least that a parameter server or a direct allreduce must do.
 *
 *     bare server|worker|allreduce INDEX WORKERS OWNERS CHUNK WINDOW plain|tls TRIAL...
 *
 * There are no frames, keys or heartbeats, as both sides know every size. A step's tensors are one
 * stream, cut into a slice for each of the OWNERS (IPV4:PORT,...): the servers, or in an allreduce
 * the workers themselves. A worker keeps at most WINDOW bytes unanswered per owner. An owner
 * receives into rings that stay in the cache, adds what all have delivered, and streams it back. */
#include "tests/bench/bare_link.h"
#include "tests/bench/trial.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

#define MAX_PEERS 64

typedef struct flow {
    bare_link link;
    size_t sent, received; /* bytes, in this step */
    size_t sendable;       /* how far sending may go for now */
    size_t first, len;     /* of the slice that it carries, in bytes */
    char *ring;            /* on an owner's side */
} flow;

typedef struct node {
    int index, owners;
    bool works, owns;
    size_t chunk_bytes, window_bytes;
    flow flows[2 * MAX_PEERS]; /* those to other owners, then those from workers */
    int outgoing, count;
    size_t summed; /* bytes of this node's slice */
} node;

static void slice(const node *n, int owner, size_t total_elems, flow *f)
{
    size_t each = ceil_div(total_elems, (size_t)n->owners);
    size_t first = min_u64((size_t)owner * each, total_elems);
    f->first = first * sizeof(float);
    f->len = min_u64(each, total_elems - first) * sizeof(float);
    f->sent = f->received = 0;
}

static void add(float *out, const float *a, const float *b, size_t len)
{
    for (size_t i = 0; i < len; i++)
        out[i] = a[i] + b[i];
}

/* Adds what every worker has delivered, in blocks that stay in the first-level cache. */
static void sum_arrivals(node *n, const trial *t)
{
    const flow *from = &n->flows[n->outgoing], *end = &n->flows[n->count];
    size_t ready = from->len;
    for (const flow *f = from; f < end; f++)
        ready = min_u64(ready, f->received - f->received % sizeof(float));
    while (n->summed < ready) {
        size_t in_ring = n->summed % n->window_bytes,
               at = (from->first + n->summed) / sizeof(float);
        size_t bytes = min_u64(min_u64(ready - n->summed, n->window_bytes - in_ring), 8 * KIB);
        const flow *f = from;
        const float *sum = n->works ? t->values + at : (const float *)((f++)->ring + in_ring);
        for (; f < end; f++, sum = t->values + at)
            add(t->values + at, sum, (const float *)(f->ring + in_ring), bytes / sizeof(float));
        n->summed += bytes;
    }
}

static void send_some(const node *n, flow *f, const trial *t)
{
    f->sendable = f->ring ? n->summed : min_u64(f->len, f->received + n->window_bytes);
    f->sent += link_send(&f->link, (const char *)t->values + f->first + f->sent,
                         min_u64(f->sendable - f->sent, n->chunk_bytes));
}

static void receive_some(const node *n, flow *f, const trial *t)
{
    char *to = (char *)t->values + f->first + f->received;
    size_t room = n->chunk_bytes;
    if (f->ring) { /* the sender's window keeps it from overrunning the ring */
        to = f->ring + f->received % n->window_bytes;
        room = min_u64(room, n->window_bytes - f->received % n->window_bytes);
    }
    f->received += link_receive(&f->link, to, min_u64(f->len - f->received, room));
}

/* Unless `patient`, only looks. Returns false when the step has nothing left to move. */
static bool await_sockets(node *n, bool patient)
{
    struct pollfd fds[COUNT_OF(n->flows)];
    bool unfinished = false, blocked = false;
    for (int i = 0; i < n->count; i++) {
        flow *f = &n->flows[i];
        bool flushed = link_flush(&f->link);
        bool in = f->received < f->len && !f->link.readable;
        bool out = (f->sent < f->sendable || !flushed) && !f->link.writable;
        fds[i] =
            (struct pollfd){in || out ? f->link.fd : -1, (in ? POLLIN : 0) | (out ? POLLOUT : 0)};
        unfinished |= f->sent < f->len || f->received < f->len || !flushed;
        blocked |= in || out;
    }
    if (blocked && poll(fds, (nfds_t)n->count, patient ? -1 : 0) > 0) {
        for (int i = 0; i < n->count; i++) {
            n->flows[i].link.readable |= (fds[i].revents & ~POLLOUT) != 0;
            n->flows[i].link.writable |= (fds[i].revents & ~POLLIN) != 0;
        }
    }
    return unfinished;
}

static bool can_move(const node *n)
{
    for (const flow *f = n->flows; f < n->flows + n->count; f++)
        if ((f->link.readable && f->received < f->len) ||
            (f->link.writable && f->sent < f->sendable))
            return true;
    return false;
}

static void step(const trial *t, void *arg)
{
    node *n = arg;
    n->summed = 0;
    for (int i = 0; i < n->count; i++) {
        int owner = i >= n->outgoing ? n->index : i + (n->owns && i >= n->index);
        slice(n, owner, t->total_elems, &n->flows[i]);
        if (!n->flows[i].link.tls)
            n->flows[i].link.readable = false;
    }
    do {
        for (int i = 0; i < n->count; i++)
            receive_some(n, &n->flows[i], t);
        if (n->owns)
            sum_arrivals(n, t);
        for (int i = 0; i < n->count; i++)
            send_some(n, &n->flows[i], t);
    } while (await_sockets(n, !can_move(n)));
}

/* Everybody takes the owners in the same order, so the handshakes cannot wait for each other. */
static void connect_all(node *n, int workers, char *const *addresses, bool tls)
{
    n->outgoing = n->works ? n->owners - n->owns : 0;
    n->count = n->outgoing + (n->owns ? workers - n->works : 0);
    int listener = n->owns ? link_listen(addresses[n->index]) : -1;
    for (int owner = 0, dialled = 0; owner < n->owners; owner++) {
        if (n->owns && owner == n->index) {
            for (int i = n->outgoing; i < n->count; i++) {
                n->flows[i].link = link_accept(listener, tls);
                n->flows[i].ring = must_alloc(n->window_bytes, 1);
            }
        } else if (n->works) {
            n->flows[dialled++].link = link_dial(addresses[owner], tls);
        }
    }
}

int main(int argc, char **argv)
{
    if (argc < 9)
        die("usage: bare server|worker|allreduce INDEX WORKERS OWNERS CHUNK WINDOW plain|tls "
            "TRIAL...");
    static node n;
    n.works = strcmp(argv[1], "server") != 0;
    n.owns = strcmp(argv[1], "worker") != 0;
    n.index = (int)must_parse(argv[2]);
    int workers = (int)must_parse(argv[3]);
    char *addresses[MAX_PEERS] = {0};
    while (argv[4] && n.owners < MAX_PEERS)
        addresses[n.owners++] = strsep(&argv[4], ",");
    n.chunk_bytes = must_parse(argv[5]);
    n.window_bytes = must_parse(argv[6]);
    if (workers < 2 || workers > MAX_PEERS || (n.owns && n.index >= n.owners))
        die("it takes 2 to %d workers, and an address for each owner", MAX_PEERS);

    connect_all(&n, workers, addresses, strcmp(argv[7], "tls") == 0);
    for (int i = 8; i < argc; i++)
        trial_run(argv[i], n.works ? n.index : TRIAL_SERVER, workers, step, &n);
    return 0;
}
