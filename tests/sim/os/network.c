#include "tests/sim/os/network.h"

#include "base/list.h"
#include "net/stream.h"
#include "tests/sim/os/disk.h"
#include "tests/sim/os/frames.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#define FIRST_FD (1 << 24) /* no real one is as high */
#define MAX_DESCRIPTORS 65536
#define MAX_CUTS 16

/* Bytes on their way. One with none is the end of the stream. */
typedef struct segment {
    list link;
    uint64_t arrival_us;
    size_t len, taken;
    uint8_t data[];
} segment;

typedef struct descriptor {
    process *owner;
    fiber *watcher;
    bool open;
    struct descriptor *far; /* NULL for an eventfd */
    uint64_t counter;

    list incoming;
    size_t incoming_bytes;

    /* Of what it sends. */
    uint32_t latency_us, bytes_per_us, window_bytes;
    uint64_t last_arrival_us;
    bool shut;
    frame_tracer tracer;
} descriptor;

static weather climate;
static descriptor descriptors[MAX_DESCRIPTORS];
static size_t descriptor_count;
static const process *cuts[MAX_CUTS][2];

#define EACH_DESCRIPTOR(d)                                                                         \
    for (descriptor *d = descriptors; d < descriptors + descriptor_count; d++)

void network_start(weather typical)
{
    climate = typical;
    descriptor_count = 0;
    memset(cuts, 0, sizeof cuts);
}

void network_finish(void)
{
    EACH_DESCRIPTOR (d)
        REQUIRE(!d->open, "%s has left a descriptor open", d->owner->name);
}

static descriptor *descriptor_of(int fd)
{
    REQUIRE(fd >= FIRST_FD && descriptors[fd - FIRST_FD].open, "descriptor %d is not open", fd);
    return &descriptors[fd - FIRST_FD];
}

static int descriptor_open(process *owner)
{
    REQUIRE(descriptor_count < MAX_DESCRIPTORS, "too many descriptors");
    descriptor *d = &descriptors[descriptor_count];
    *d = (descriptor){.owner = owner, .open = true};
    list_init(&d->incoming);
    return FIRST_FD + (int)descriptor_count++;
}

void network_connect(process *from, process *to, int fds[2])
{
    fds[0] = descriptor_open(from);
    fds[1] = descriptor_open(to);
    for (int i = 0; i < 2; i++) {
        descriptor *d = descriptor_of(fds[i]);
        d->far = descriptor_of(fds[!i]);
        d->latency_us = any_scale(&sim_dice, climate.latency_us / 16 + 1, climate.latency_us);
        d->bytes_per_us = any_scale(&sim_dice, climate.bytes_per_us / 8 + 1, climate.bytes_per_us);
        d->window_bytes = any_scale(&sim_dice, 8 * KIB, 512 * KIB);
    }
}

void network_slow_down(int fd)
{
    descriptor_of(fd)->latency_us = (uint32_t)min_u64(16 * (uint64_t)climate.latency_us, 15000);
}

void network_expect_frames(int fd)
{
    descriptor_of(fd)->tracer.on = sim_verbose;
}

/* ---- Faults ---- */

void network_cut_from(const process *from, const process *to)
{
    size_t i = 0;
    while (cuts[i][0] || cuts[i][1])
        REQUIRE(++i < MAX_CUTS, "too many cuts");
    cuts[i][0] = from;
    cuts[i][1] = to;
}

void network_mend_from(const process *from, const process *to)
{
    for (size_t i = 0; i < MAX_CUTS; i++) {
        if (cuts[i][0] == from && cuts[i][1] == to) {
            cuts[i][0] = cuts[i][1] = NULL;
            break;
        }
    }
    EACH_DESCRIPTOR (d)
        fiber_poke(d->watcher, sim_now_us);
}

bool network_is_cut_from(const process *from, const process *to)
{
    for (size_t i = 0; i < MAX_CUTS; i++) {
        const process *one = cuts[i][0], *other = cuts[i][1];
        if ((one || other) && (!one || one == from) && (!other || other == to))
            return true;
    }
    return false;
}

void network_cut(const process *a, const process *b)
{
    network_cut_from(a, b);
    network_cut_from(b, a);
}

void network_mend(const process *a, const process *b)
{
    network_mend_from(a, b);
    network_mend_from(b, a);
}

bool network_is_cut(const process *a, const process *b)
{
    return network_is_cut_from(a, b) || network_is_cut_from(b, a);
}

/* ---- Sending ---- */

static segment *send_segment(descriptor *d, size_t len)
{
    segment *s = malloc(sizeof *s + len);
    REQUIRE(s, "out of memory");
    uint64_t delay_us = d->latency_us * (one_in(&sim_dice, 64) ? 8 : 1);
    d->last_arrival_us = max_u64(d->last_arrival_us, sim_now_us + delay_us) + len / d->bytes_per_us;
    *s = (segment){.arrival_us = d->last_arrival_us, .len = len};
    list_append(&d->far->incoming, &s->link);
    d->far->incoming_bytes += len;
    fiber_poke(d->far->watcher, s->arrival_us);
    return s;
}

REAL(size_t, pacer_frame_bytes, const void *pacer, double pace);

STAND_IN(size_t, pacer_frame_bytes, const void *pacer, double pace)
{
    return climate.small_frames ? any_scale(&sim_dice, 64, 16 * KIB)
                                : real_pacer_frame_bytes(pacer, pace);
}

static void shut(descriptor *d)
{
    if (!d->shut && d->far->open)
        send_segment(d, 0);
    d->shut = true;
}

/* Loses what has yet to arrive at `d` by then. */
static void discard_incoming(descriptor *d, uint64_t from_us)
{
    LIST_EACH (segment, s, &d->incoming, link) {
        if (s->arrival_us < from_us)
            continue;
        d->incoming_bytes -= s->len - s->taken;
        list_remove(&s->link);
        free(s);
    }
}

static bool is_gone(const descriptor *d)
{
    return !d->open || d->owner->killed;
}

void process_kill(process *p)
{
    if (p->killed)
        return;
    p->killed = true;
    p->frozen = false;
    EACH_DESCRIPTOR (d) {
        if (d->owner != p || !d->open || !d->far)
            continue;
        discard_incoming(d, 0);
        if (!d->shut && one_in(&sim_dice, 2))
            discard_incoming(d->far, sim_now_us + 1 + below(&sim_dice, d->latency_us));
        shut(d);
        fiber_poke(d->watcher, sim_now_us);
        fiber_poke(d->far->watcher, sim_now_us);
    }
}

/* When the end of the stream reaches `d`, so that writing to one who has gone fails. */
static uint64_t reset_us(const descriptor *d)
{
    bool known = is_gone(d->far) && !network_is_cut(d->owner, d->far->owner);
    return known ? d->far->last_arrival_us + d->latency_us : NEVER_US;
}

ssize_t stream_write(stream *s, const struct iovec *iov, int count, fault *err)
{
    descriptor *d = descriptor_of(s->fd);
    if (d->shut || reset_us(d) <= sim_now_us) {
        fault_format(err, GKV_E_LOST, "Broken pipe");
        return STREAM_CLOSED;
    }
    size_t total = 0, at = 0;
    for (int i = 0; i < count; i++)
        total += iov[i].iov_len;
    if (is_gone(d->far))
        return (ssize_t)total;
    total = min_u64(total, d->window_bytes - d->far->incoming_bytes);
    for (size_t left = total, len; left > 0; left -= len) {
        len = one_in(&sim_dice, 3) ? between(&sim_dice, 1, (uint32_t)left) : left;
        uint8_t *data = send_segment(d, len)->data;
        for (size_t filled = 0, n; filled < len; filled += n, at += n) {
            for (; at == iov->iov_len; iov++)
                at = 0;
            n = min_u64(len - filled, iov->iov_len - at);
            memcpy(data + filled, (const uint8_t *)iov->iov_base + at, n);
        }
        trace_frames(&d->tracer, d->far->owner->name, data, len);
    }
    return total > 0 ? (ssize_t)total : STREAM_AGAIN;
}

int stream_flush(stream *s, fault *err)
{
    (void)s, (void)err;
    return 0;
}

STAND_IN(int, shutdown, int fd, int how)
{
    (void)how;
    shut(descriptor_of(fd));
    return 0;
}

/* ---- Receiving ---- */

static uint64_t arrival_us(const descriptor *d)
{
    const segment *first = LIST_HEAD_OF(&d->incoming, segment, link);
    return first && !network_is_cut_from(d->far->owner, d->owner) ? first->arrival_us : NEVER_US;
}

ssize_t stream_read(stream *s, const struct iovec *iov, int count, fault *err)
{
    descriptor *d = descriptor_of(s->fd);
    bool ended = d->owner->killed, was_full = d->incoming_bytes == d->far->window_bytes;
    size_t total = 0;
    for (size_t at = 0; count > 0 && !ended && arrival_us(d) <= sim_now_us;) {
        segment *first = LIST_HEAD_OF(&d->incoming, segment, link);
        size_t n = min_u64(first->len - first->taken, iov->iov_len - at);
        memcpy((uint8_t *)iov->iov_base + at, first->data + first->taken, n);
        ended = first->len == 0;
        first->taken += n;
        total += n;
        at += n;
        if (at == iov->iov_len)
            iov++, count--, at = 0;
        if (first->taken == first->len && !ended)
            free(LIST_POP(&d->incoming, segment, link));
    }
    d->incoming_bytes -= total;
    if (total >= 4 * KIB && d->incoming_bytes > 0)
        fibers_wake(&d->far->owner->sends_bulk);
    if (was_full && total > 0)
        fiber_poke(d->far->watcher, sim_now_us);
    if (total > 0 || !ended)
        return total > 0 ? (ssize_t)total : STREAM_AGAIN;
    fault_format(err, GKV_E_LOST, "the connection was closed");
    return STREAM_CLOSED;
}

uint64_t descriptor_ready_us(int fd, bool to_write, fiber *watcher)
{
    descriptor *d = descriptor_of(fd);
    d->watcher = watcher;
    if (!d->far)
        return d->counter > 0 ? 0 : NEVER_US;
    if (d->owner->killed)
        return 0;
    if (!to_write)
        return arrival_us(d);
    return d->far->incoming_bytes < d->window_bytes ? 0 : NEVER_US;
}

REAL(int, close, int fd);

STAND_IN(int, close, int fd)
{
    if (fd < FIRST_FD)
        return disk_close(fd) ? 0 : real_close(fd);
    descriptor *d = descriptor_of(fd);
    if (d->far) {
        shut(d);
        discard_incoming(d, 0);
        fiber_poke(d->far->watcher, sim_now_us);
    }
    d->open = false;
    d->watcher = NULL;
    return 0;
}

void stream_close(stream *s)
{
    if (s->fd >= 0)
        stand_in_close(s->fd);
    s->fd = -1;
}

/* ---- Eventfds ---- */

STAND_IN(int, eventfd, unsigned initial, int flags)
{
    (void)initial, (void)flags;
    return descriptor_open(process_self());
}

STAND_IN(int, eventfd_write, int fd, eventfd_t value)
{
    descriptor *d = descriptor_of(fd);
    d->counter += value;
    fiber_poke(d->watcher, sim_now_us + below(&sim_dice, 20));
    return 0;
}

STAND_IN(int, eventfd_read, int fd, eventfd_t *value)
{
    descriptor *d = descriptor_of(fd);
    *value = d->counter;
    d->counter = 0;
    return *value > 0 ? 0 : -1;
}
