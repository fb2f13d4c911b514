#include "net/shared_link.h"

#include "net/ring.h"
#include "net/stream.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define HEADER_BYTES ((size_t)getpagesize())

/* The other end can begin on one step while this one copies the next. */
#define STEP_BYTES (64 * KIB)

/* The memory begins with the server's and the client's. Then come the rings that they write. */
typedef struct side {
    ring_counters written;
    _Alignas(128) _Atomic uint32_t dozing; /* what it awaits, with SHARED_INPUT inverted so that
                                              zero is how it begins */
} side;

_Static_assert(2 * sizeof(side) <= 4 * KIB, "the header has room for both sides");

struct shared_link {
    uint8_t *memory;
    side *own, *other;
    ring in, out;
    int bell_fd;
    bool hung_up;
    size_t awaited_bytes; /* that must have come for there to be input */
};

size_t shared_link_bytes(size_t ring_bytes)
{
    return HEADER_BYTES + 2 * ring_bytes;
}

static size_t mapped_bytes(size_t ring_bytes)
{
    return shared_link_bytes(ring_bytes) + ring_bytes;
}

/* The header, the ring that this end writes, and twice the one that it reads: so what wraps around
 * is still in one piece. */
static uint8_t *map_rings(int fd, size_t ring_bytes, size_t own)
{
    const int access = PROT_READ | PROT_WRITE;
    uint8_t *memory = mmap(NULL, mapped_bytes(ring_bytes), access, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        return NULL;
    for (size_t i = 0; i < 3; i++) {
        off_t from = (off_t)(HEADER_BYTES + (i == 0 ? own : !own) * ring_bytes);
        if (mmap(memory + HEADER_BYTES + i * ring_bytes, ring_bytes, access, MAP_SHARED | MAP_FIXED,
                 fd, from) == MAP_FAILED) {
            munmap(memory, mapped_bytes(ring_bytes));
            return NULL;
        }
    }
    madvise(memory, mapped_bytes(ring_bytes), MADV_DONTFORK);
    return memory;
}

shared_link *shared_link_new(int memory_fd, size_t ring_bytes, int bell_fd, bool is_server)
{
    size_t own = !is_server, other = is_server, bytes = mapped_bytes(ring_bytes);
    uint8_t *memory = map_rings(memory_fd, ring_bytes, own);
    if (!memory)
        return NULL;
    shared_link *l = malloc(sizeof *l);
    if (!l) {
        munmap(memory, bytes);
        return NULL;
    }
    side *sides = (side *)memory;
    *l = (shared_link){
        .memory = memory,
        .own = &sides[own],
        .other = &sides[other],
        .in = {&sides[other].written, memory + HEADER_BYTES + ring_bytes, ring_bytes},
        .out = {&sides[own].written, memory + HEADER_BYTES, ring_bytes},
        .bell_fd = bell_fd,
        .awaited_bytes = 1,
    };
    return l;
}

void shared_link_free(shared_link *l)
{
    if (l)
        munmap(l->memory, mapped_bytes(l->in.size_bytes));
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
    bool input =
        wanted & SHARED_INPUT && (l->hung_up || (size_t)ring_readable(&l->in) >= l->awaited_bytes);
    bool room = wanted & SHARED_ROOM && ring_writable(&l->out) != 0;
    return (input ? SHARED_INPUT : 0) | (room ? SHARED_ROOM : 0);
}

/* ---- Bytes ---- */

static ssize_t refuse_counter(fault *err)
{
    fault_format(err, GKV_E_PROTOCOL, "it has garbled the shared memory");
    return STREAM_CLOSED;
}

static ssize_t nothing_yet(const shared_link *l, fault *err)
{
    if (!l->hung_up)
        return STREAM_AGAIN;
    fault_format(err, GKV_E_LOST, "the connection was closed");
    return STREAM_CLOSED;
}

ssize_t shared_link_read(shared_link *l, const struct iovec *iov, int count, fault *err)
{
    l->awaited_bytes = 1;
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
    return nothing_yet(l, err);
}

size_t shared_link_held(const shared_link *l)
{
    return (size_t)ring_readable(&l->in);
}

bool shared_link_can_lend(const shared_link *l, size_t len)
{
    return len <= l->in.size_bytes / 2 && l->in.position % LENT_ALIGNMENT == 0;
}

ssize_t shared_link_borrow(shared_link *l, size_t len, uint8_t **data, fault *err)
{
    ssize_t held = ring_readable(&l->in);
    if (held < 0)
        return refuse_counter(err);
    l->awaited_bytes = (size_t)held < len ? len : 1;
    *data = ring_peek(&l->in);
    return (size_t)held < len ? nothing_yet(l, err) : (ssize_t)len;
}

void shared_link_give_back(shared_link *l, size_t len)
{
    ring_skip(&l->in, len);
    ring_bell(l, SHARED_ROOM);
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
