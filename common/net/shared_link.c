#include "net/shared_link.h"

#include "net/ring.h"
#include "net/stream.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>

#define HEADER_BYTES (4 * KIB)

/* The other end can begin on one step while this one copies the next. */
#define STEP_BYTES (64 * KIB)

/* The memory begins with the server's and the client's. Then come the rings that they write. */
typedef struct side {
    ring_counters written;
    _Alignas(128) _Atomic uint32_t dozing; /* what it awaits, with SHARED_INPUT inverted so that
                                              zero is how it begins */
} side;

_Static_assert(2 * sizeof(side) <= HEADER_BYTES, "the header has room for both sides");

struct shared_link {
    uint8_t *memory;
    side *own, *other;
    ring in, out;
    int bell_fd;
    bool hung_up;
};

size_t shared_link_bytes(size_t ring_bytes)
{
    return HEADER_BYTES + 2 * ring_bytes;
}

shared_link *shared_link_new(int memory_fd, size_t ring_bytes, int bell_fd, bool is_server)
{
    size_t bytes = shared_link_bytes(ring_bytes);
    uint8_t *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, 0);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, bytes, MADV_DONTFORK);
    shared_link *l = malloc(sizeof *l);
    if (!l) {
        munmap(memory, bytes);
        return NULL;
    }
    side *sides = (side *)memory;
    size_t own = !is_server, other = is_server;
    *l = (shared_link){
        .memory = memory,
        .own = &sides[own],
        .other = &sides[other],
        .in = {&sides[other].written, memory + HEADER_BYTES + other * ring_bytes, ring_bytes},
        .out = {&sides[own].written, memory + HEADER_BYTES + own * ring_bytes, ring_bytes},
        .bell_fd = bell_fd,
    };
    return l;
}

void shared_link_free(shared_link *l)
{
    if (l)
        munmap(l->memory, shared_link_bytes(l->in.size_bytes));
    free(l);
}

/* ---- The bell ---- */

void shared_link_await(shared_link *l, unsigned wanted)
{
    atomic_store(&l->own->dozing, wanted ^ SHARED_INPUT);
}

/* A bell that cannot be sent has others before it, or nobody to hear it. */
static void ring_bell(shared_link *l, unsigned news)
{
    if ((atomic_load(&l->other->dozing) ^ SHARED_INPUT) & news &&
        atomic_exchange(&l->other->dozing, SHARED_INPUT) != SHARED_INPUT)
        send(l->bell_fd, "", 1, MSG_NOSIGNAL);
}

void shared_link_answer(shared_link *l)
{
    char bells[64];
    ssize_t got = recv(l->bell_fd, bells, sizeof bells, 0);
    l->hung_up |= got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR);
}

unsigned shared_link_ready(const shared_link *l, unsigned wanted)
{
    bool input = wanted & SHARED_INPUT && (l->hung_up || ring_readable(&l->in) != 0);
    bool room = wanted & SHARED_ROOM && ring_writable(&l->out) != 0;
    return (input ? SHARED_INPUT : 0) | (room ? SHARED_ROOM : 0);
}

/* ---- Bytes ---- */

static ssize_t refuse_counter(fault *err)
{
    fault_format(err, GKV_E_PROTOCOL, "it has garbled the shared memory");
    return STREAM_CLOSED;
}

ssize_t shared_link_read(shared_link *l, const struct iovec *iov, int count, fault *err)
{
    iov_cursor to = {iov, iov + count};
    size_t total = 0;
    for (ssize_t held; to.iov < to.end && (held = ring_readable(&l->in)) != 0;) {
        if (held < 0)
            return refuse_counter(err);
        total += ring_read(&l->in, &to, min_u64((size_t)held, STEP_BYTES));
    }
    if (total > 0) {
        ring_bell(l, SHARED_ROOM);
        return (ssize_t)total;
    }
    if (!l->hung_up)
        return STREAM_AGAIN;
    fault_format(err, GKV_E_LOST, "the connection was closed");
    return STREAM_CLOSED;
}

ssize_t shared_link_write(shared_link *l, const struct iovec *iov, int count, fault *err)
{
    iov_cursor from = {iov, iov + count};
    size_t total = 0;
    for (ssize_t room; from.iov < from.end && (room = ring_writable(&l->out)) != 0;) {
        if (room < 0)
            return refuse_counter(err);
        total += ring_write(&l->out, &from, min_u64((size_t)room, STEP_BYTES));
        ring_bell(l, SHARED_INPUT);
    }
    return total > 0 ? (ssize_t)total : STREAM_AGAIN;
}
