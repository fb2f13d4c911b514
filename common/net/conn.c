#include "net/conn.h"

#include "base/clock.h"
#include "base/text.h"
#include "codec/codec.h"
#include "net/shared_link.h"

#include <event2/event.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define INBOX_BYTES (32 * KIB)
#define BATCH_FRAMES 64

/* How much to read beyond a large payload, where the next is likely to be large too. */
#define PEEK_BYTES (2 * KIB)

/* A frame that has been taken from the endpoint can no longer be overtaken, so take few. */
#define BATCH_BYTES (128 * KIB)

/* What one connection may move before the others have their turn. */
#define TURN_BYTES (512 * KIB)

#define LEAST_LENT_BYTES (16 * KIB)

#define LINGER_US 1000000

typedef struct outgoing {
    uint8_t header[FRAME_HEADER_BYTES];
    slice payload;
} outgoing;

struct conn {
    loop *loop;
    list link;
    stream stream;
    pool *buffers;
    endpoint end; /* its ops are NULL once it has been told of the end */
    struct event *readable, *writable, *timer;
    task reading, writing;
    polled rings;    /* if the stream is in shared memory */
    bool wants_room; /* in those */
    heartbeat heartbeat;
    uint64_t ticked_us;
    uint64_t closed_us; /* 0 until it lingers */
    bool dead;          /* the socket is of no more use */

    frame frame;   /* whose payload is being read */
    slice payload; /* empty between frames */
    size_t payload_read;
    bool borrows; /* the payload, from shared memory, once it is all there */
    size_t inbox_start, inbox_end;

    outgoing batch[BATCH_FRAMES];
    size_t batch_count, batch_bytes;
    uint64_t batched_bytes; /* ever */
    size_t written;         /* of the batch's first frame */
    uint64_t stuck_us;      /* since when the socket has taken nothing, or 0 */
    bool ping_due;
    writer farewell; /* all that is left to send while it lingers */

    _Alignas(8) uint8_t inbox[INBOX_BYTES];
};

/* Within a host and without a cipher, nothing waits long behind more bytes, and each switch of
 * process is costly. */
static size_t allowance(const conn *c, size_t bytes)
{
    return c->stream.within_host && !c->stream.tls ? 4 * bytes : bytes;
}

static void set_stuck(conn *c, uint64_t since_us)
{
    c->loop->stuck += (size_t)((since_us != 0) - (c->stuck_us != 0));
    c->stuck_us = since_us;
}

/* ---- Readiness in shared memory ---- */

static unsigned wanted_of_rings(const conn *c)
{
    return SHARED_INPUT | (c->wants_room ? SHARED_ROOM : 0);
}

static void look_at_rings(polled *s)
{
    conn *c = CONTAINER_OF(s, conn, rings);
    unsigned ready = shared_link_ready(c->stream.shared, wanted_of_rings(c));
    if (ready & SHARED_INPUT)
        loop_defer(c->loop, &c->reading);
    if (ready & SHARED_ROOM) {
        c->wants_room = false;
        loop_defer(c->loop, &c->writing);
    }
}

static void doze_on_rings(polled *s)
{
    conn *c = CONTAINER_OF(s, conn, rings);
    shared_link_await(c->stream.shared, wanted_of_rings(c));
    look_at_rings(s);
}

/* More is likely to come soon. */
static void stay_awake(conn *c)
{
    if (!c->stream.shared)
        return;
    if (list_empty(&c->rings.link))
        shared_link_await(c->stream.shared, 0);
    loop_watch(c->loop, &c->rings);
}

static void ask_for_room(conn *c)
{
    c->wants_room = true;
    stay_awake(c);
    if (!c->stream.shared)
        event_add(c->writable, NULL);
}

/* ---- Ending ---- */

static void conn_free(conn *c)
{
    set_stuck(c, 0);
    list_remove(&c->link);
    list_remove(&c->reading.link);
    list_remove(&c->writing.link);
    loop_forget(c->loop, &c->rings);
    struct event *events[] = {c->readable, c->writable, c->timer};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i])
            event_free(events[i]);
    stream_close(&c->stream);
    writer_fini(&c->farewell);
    free(c);
}

static void put_frame(writer *w, const outgoing *out, size_t skip)
{
    size_t of_header = min_u64(skip, FRAME_HEADER_BYTES), of_payload = skip - of_header;
    put_bytes(w, out->header + of_header, FRAME_HEADER_BYTES - of_header);
    if (of_payload < out->payload.len)
        put_bytes(w, out->payload.data + of_payload, out->payload.len - of_payload);
}

static void put_farewell(writer *w, const fault *why, uint32_t flags)
{
    uint8_t room[sizeof *why + 16];
    writer body = WRITER_ON(room);
    put_fault(&body, why);
    outgoing out = {.payload = {.data = body.data, .len = body.len}};
    frame_encode(&(frame){FRAME_FAIL, .len_bytes = (uint32_t)body.len, .flags = flags}, out.header);
    put_frame(w, &out, 0);
}

/* Sends what it can of the farewell, and then the end of the stream. */
static void say_goodbye(conn *c)
{
    fault ignored;
    ssize_t n = 0;
    if (c->written < c->farewell.len) {
        struct iovec rest = {c->farewell.data + c->written, c->farewell.len - c->written};
        n = stream_write(&c->stream, &rest, 1, &ignored);
        c->written += n > 0 ? (size_t)n : 0;
    }
    if (n >= 0)
        n = c->written < c->farewell.len ? STREAM_AGAIN : stream_flush(&c->stream, &ignored);
    c->dead |= n == STREAM_CLOSED;
    if (n == STREAM_AGAIN)
        ask_for_room(c);
    else
        shutdown(c->stream.fd, SHUT_WR);
}

static void finish(conn *c, const fault *why, const fault *farewell, uint32_t flags)
{
    if (c->closed_us)
        return;
    c->closed_us = clock_now_us();
    /* A frame that has begun must end, but from a copy, since its owner wants it back. */
    if (c->written > 0 && !c->dead)
        put_frame(&c->farewell, &c->batch[0], c->written);
    if (farewell && !c->dead)
        put_farewell(&c->farewell, farewell, flags);
    c->written = 0;
    c->dead |= c->farewell.failed;
    if (!c->dead)
        say_goodbye(c);
    loop_defer(c->loop, &c->reading);

    /* The endpoint hears first, so that its requests have failed when their tensors come back. */
    endpoint end = c->end;
    c->end.ops = NULL;
    if (end.ops)
        end.ops->closed(end.self, why, c->closed_us);
    slice_drop(&c->payload);
    while (c->batch_count > 0)
        slice_drop(&c->batch[--c->batch_count].payload);
}

void conn_close(conn *c, const fault *why, uint32_t flags)
{
    finish(c, why, flags == CONN_QUIET ? NULL : why, flags);
}

static void hang_up(conn *c, const fault *why)
{
    c->dead = true;
    finish(c, why, NULL, 0);
}

/* Ends it for something that the other end did or did not do, which `why` tells from this side. */
static void expel(conn *c, const fault *why)
{
    fault farewell;
    gkv_status status = why->status == GKV_E_TIMEOUT ? GKV_E_LOST : why->status;
    fault_format(&farewell, status, "gave up on %s: %s",
                 c->end.far_name ? c->end.far_name : "its peer", why->message);
    c->loop->protocol_errors += why->status == GKV_E_PROTOCOL;
    c->loop->timeouts += why->status == GKV_E_TIMEOUT;
    finish(c, why, &farewell, FLAG_UNSIGNED);
}

/* Reading on keeps the kernel from answering with a reset, which could overtake the farewell. */
static void linger(conn *c)
{
    fault ignored;
    struct iovec bin = {c->inbox, INBOX_BYTES};
    for (size_t total = 0; !c->dead && total < TURN_BYTES; total += INBOX_BYTES) {
        ssize_t n = stream_read(&c->stream, &bin, 1, &ignored);
        c->dead = n == STREAM_CLOSED;
        if (n < (ssize_t)INBOX_BYTES)
            break;
    }
    if (c->dead || clock_now_us() - c->closed_us >= LINGER_US)
        conn_free(c);
}

/* ---- Reading ---- */

/* Values that are to be summed need no place of their own in between. */
static bool is_worth_lending(const conn *c, const frame *f)
{
    return c->stream.shared && f->len_bytes >= LEAST_LENT_BYTES && f->codec == CODEC_NONE &&
           !(f->flags & FLAG_ZSTD) &&
           (f->type == FRAME_PUSH || f->type == FRAME_SHARE || f->type == FRAME_BUNDLE);
}

static gkv_status deliver(conn *c, slice payload, uint64_t now_us, fault *err)
{
    gkv_status status = GKV_OK;
    if (c->frame.type != FRAME_PING)
        status = c->end.ops->receive(c->end.self, &c->frame, &payload, now_us, err);
    slice_drop(&payload);
    return status;
}

static gkv_status deliver_if_whole(conn *c, uint64_t now_us, fault *err)
{
    if (!c->payload.owner || c->payload_read < c->payload.len)
        return GKV_OK;
    slice payload = c->payload;
    c->payload = (slice){0};
    return deliver(c, payload, now_us, err);
}

/* Tells the endpoint of the next group of keys in the inbox. Returns where their frames end. */
static uint64_t look_ahead(const conn *c)
{
    uint64_t keys[PREFETCH_GROUP], at = c->inbox_start;
    size_t count = 0;
    while (count < PREFETCH_GROUP && at + FRAME_HEADER_BYTES <= c->inbox_end) {
        at += frame_peek(c->inbox + at, &keys[count]);
        count += keys[count] != 0 && (count == 0 || keys[count] != keys[count - 1]);
    }
    if (count > 1 && c->end.ops->foresee)
        c->end.ops->foresee(c->end.self, keys, count);
    return at;
}

/* Takes the frames out of the inbox. Of the last, it may find just the beginning. */
static gkv_status parse(conn *c, uint64_t now_us, fault *err)
{
    uint64_t foreseen = 0;
    while (!c->closed_us && !c->payload.owner && !c->borrows &&
           c->inbox_end - c->inbox_start >= FRAME_HEADER_BYTES) {
        if (c->inbox_start >= foreseen)
            foreseen = look_ahead(c);
        TRY(frame_decode(c->inbox + c->inbox_start, &c->frame, err));
        c->inbox_start += FRAME_HEADER_BYTES;
        uint8_t *data = c->inbox + c->inbox_start;
        size_t len = c->frame.len_bytes, here = min_u64(len, c->inbox_end - c->inbox_start);
        c->inbox_start += here;
        if (here == len && (len == 0 || (uintptr_t)data % 8 == 0)) {
            TRY(deliver(c, (slice){.data = data, .len = len}, now_us, err));
            continue;
        }
        c->borrows = here == 0 && is_worth_lending(c, &c->frame) &&
                     shared_link_can_lend(c->stream.shared, len);
        if (c->borrows)
            break;
        if (c->end.ops->destination)
            c->payload = c->end.ops->destination(c->end.self, &c->frame);
        if (!c->payload.owner && !slice_new(c->buffers, len, &c->payload))
            return fault_no_memory(err);
        memcpy(c->payload.data, data, here);
        c->payload_read = here;
        TRY(deliver_if_whole(c, now_us, err));
    }
    c->inbox_end -= c->inbox_start;
    memmove(c->inbox, c->inbox + c->inbox_start, c->inbox_end);
    c->inbox_start = 0;
    return GKV_OK;
}

/* Takes note of what a read gave, and says whether that was any bytes. */
static bool note_read(conn *c, ssize_t n, const fault *why)
{
    if (n == STREAM_CLOSED)
        (why->status == GKV_E_PROTOCOL && c->stream.shared ? expel : hang_up)(c, why);
    if (n < 0)
        return false;
    stay_awake(c);
    c->heartbeat.heard_us = clock_now_us();
    atomic_fetch_add_explicit(&c->loop->bytes_in, (size_t)n, memory_order_relaxed);
    c->loop->waiting_since_us = 0;
    return true;
}

static size_t read_in_place(conn *c)
{
    fault why;
    size_t len = c->frame.len_bytes;
    slice values = {.len = len};
    if (!note_read(c, shared_link_borrow(c->stream.shared, len, &values.data, &why), &why))
        return 0;
    c->borrows = false;
    gkv_status status = deliver(c, values, c->heartbeat.heard_us, &why);
    shared_link_give_back(c->stream.shared, len);
    if (status != GKV_OK)
        expel(c, &why);
    return c->closed_us ? 0 : len;
}

/* A read of shared memory is cheap, and one that stops at a header leaves its payload to be lent.
 */
static size_t inbox_appetite(const conn *c)
{
    if (c->stream.shared && shared_link_held(c->stream.shared) >= LEAST_LENT_BYTES)
        return FRAME_HEADER_BYTES - c->inbox_end;
    return c->frame.len_bytes > INBOX_BYTES ? PEEK_BYTES : INBOX_BYTES - c->inbox_end;
}

/* Returns the number of bytes if there may be more, and otherwise 0. */
static size_t read_once(conn *c)
{
    if (c->borrows)
        return read_in_place(c);
    struct iovec iov[2];
    int count = 0;
    size_t of_payload = c->payload.len - min_u64(c->payload_read, c->payload.len);
    if (of_payload > 0)
        iov[count++] = (struct iovec){c->payload.data + c->payload_read, of_payload};
    size_t of_inbox = inbox_appetite(c);
    iov[count++] = (struct iovec){c->inbox + c->inbox_end, of_inbox};

    fault why;
    ssize_t n = stream_read(&c->stream, iov, count, &why);
    if (!note_read(c, n, &why))
        return 0;
    uint64_t now_us = c->heartbeat.heard_us;
    c->payload_read += min_u64((size_t)n, of_payload);
    c->inbox_end += (size_t)n - min_u64((size_t)n, of_payload);
    if (deliver_if_whole(c, now_us, &why) != GKV_OK || parse(c, now_us, &why) != GKV_OK)
        expel(c, &why);
    return (size_t)n == of_payload + of_inbox && !c->closed_us ? (size_t)n : 0;
}

static void read_some(conn *c)
{
    for (size_t total = 0, n; (n = read_once(c)) > 0;) {
        total += n;
        if (total >= allowance(c, TURN_BYTES)) {
            /* TLS may hold bytes that the socket's readiness does not show. */
            loop_defer(c->loop, &c->reading);
            return;
        }
    }
}

static void run_reading(task *t)
{
    conn *c = CONTAINER_OF(t, conn, reading);
    if (c->closed_us)
        linger(c);
    else
        read_some(c);
}

static void on_readable(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    conn *c = arg;
    if (c->stream.shared) {
        shared_link_answer(c->stream.shared);
        stay_awake(c);
    }
    if (list_empty(&c->reading.link))
        run_reading(&c->reading);
}

/* ---- Writing ---- */

static void add_to_batch(conn *c, const frame *f, slice payload)
{
    outgoing *out = &c->batch[c->batch_count++];
    frame_encode(f, out->header);
    out->payload = payload;
    c->batch_bytes += FRAME_HEADER_BYTES + payload.len;
    c->batched_bytes += FRAME_HEADER_BYTES + payload.len;
}

/* A ping's payload is ignored, so it serves as padding. */
static void align_next_payload(conn *c)
{
    static uint8_t zeros[LENT_ALIGNMENT];
    size_t len =
        (0 - (c->batched_bytes + FRAME_HEADER_BYTES + FRAME_HEADER_BYTES)) % LENT_ALIGNMENT;
    add_to_batch(c, &(frame){FRAME_PING, .len_bytes = (uint32_t)len},
                 (slice){.data = zeros, .len = len});
}

/* False if the endpoint had no more. */
static bool fill_batch(conn *c, uint64_t now_us)
{
    while (c->batch_count + 1 < BATCH_FRAMES &&
           c->batch_bytes - c->written < allowance(c, BATCH_BYTES)) {
        frame f;
        f.type = 0;
        slice payload = {0};
        fault why;
        if (c->end.ops->next(c->end.self, &f, &payload, now_us, &why) != GKV_OK)
            finish(c, &why, &why, 0);
        if (f.type == 0 && c->ping_due && c->batch_count == 0)
            f = (frame){FRAME_PING};
        c->ping_due = false;
        if (c->closed_us || f.type == 0) {
            slice_drop(&payload);
            return false;
        }
        if (is_worth_lending(c, &f))
            align_next_payload(c);
        add_to_batch(c, &f, payload);
    }
    return true;
}

static int gather(conn *c, struct iovec *iov)
{
    int count = 0;
    size_t skip = c->written;
    for (outgoing *out = c->batch; out < c->batch + c->batch_count; out++) {
        struct iovec parts[] = {{out->header, FRAME_HEADER_BYTES},
                                {out->payload.data, out->payload.len}};
        for (size_t i = 0; i < COUNT_OF(parts); i++) {
            size_t skipped = min_u64(skip, parts[i].iov_len);
            skip -= skipped;
            if (skipped < parts[i].iov_len)
                iov[count++] = (struct iovec){(uint8_t *)parts[i].iov_base + skipped,
                                              parts[i].iov_len - skipped};
        }
    }
    return count;
}

static void consume(conn *c, size_t bytes)
{
    slice sent[BATCH_FRAMES];
    size_t count = 0;
    c->written += bytes;
    for (; count < c->batch_count; count++) {
        size_t frame_bytes = FRAME_HEADER_BYTES + c->batch[count].payload.len;
        if (c->written < frame_bytes)
            break;
        c->written -= frame_bytes;
        c->batch_bytes -= frame_bytes;
        sent[count] = c->batch[count].payload;
    }
    c->batch_count -= count;
    memmove(c->batch, c->batch + count, c->batch_count * sizeof *c->batch);
    /* Last, since giving a tensor back can have consequences for this connection. */
    for (size_t i = 0; i < count; i++)
        slice_drop(&sent[i]);
}

static void write_failed(conn *c, const fault *why)
{
    /* The other end may have said why it went. */
    while (!c->closed_us && read_once(c) > 0)
        continue;
    hang_up(c, why);
}

static void wait_for_room(conn *c, uint64_t now_us, bool progressed)
{
    if (progressed || !c->stuck_us)
        set_stuck(c, now_us);
    ask_for_room(c);
}

static void write_some(conn *c)
{
    fault why;
    uint64_t now_us = clock_now_us();
    ssize_t n = 0;
    size_t total = 0;
    for (bool more = true; more && n >= 0 && !c->closed_us;) {
        if (total >= allowance(c, TURN_BYTES)) {
            loop_defer(c->loop, &c->writing);
            break;
        }
        more = fill_batch(c, now_us);
        if (c->batch_count == 0)
            break;
        struct iovec iov[2 * BATCH_FRAMES];
        n = stream_write(&c->stream, iov, gather(c, iov), &why);
        if (n < 0)
            break;
        total += (size_t)n;
        stay_awake(c);
        c->heartbeat.spoke_us = now_us;
        atomic_fetch_add_explicit(&c->loop->bytes_out, (size_t)n, memory_order_relaxed);
        consume(c, (size_t)n);
        n = c->batch_count > 0 ? STREAM_AGAIN : 0;
    }
    if (c->closed_us)
        return;
    if (n == 0)
        n = stream_flush(&c->stream, &why);
    if (n == STREAM_CLOSED)
        write_failed(c, &why);
    else if (n == STREAM_AGAIN)
        wait_for_room(c, now_us, total > 0);
    else
        set_stuck(c, 0);
}

static void run_writing(task *t)
{
    conn *c = CONTAINER_OF(t, conn, writing);
    if (!c->closed_us)
        write_some(c);
    else if (!c->dead)
        say_goodbye(c);
}

static void on_writable(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    conn *c = arg;
    loop_defer(c->loop, &c->writing);
}

void conn_wake(void *arg)
{
    conn *c = arg;
    if (!c->stuck_us && !c->closed_us)
        loop_defer(c->loop, &c->writing);
}

/* ---- Liveness ---- */

/* Any byte proves life. This one gives no payload back, so the endpoint hears nothing of it. A
 * failure is left for the next read or write to find. */
static void send_one_byte(conn *c, uint64_t now_us)
{
    if (c->batch_count == 0)
        add_to_batch(c, &(frame){FRAME_PING}, (slice){0});
    conn_wake(c);
    const slice *payload = &c->batch[0].payload;
    bool gives_back = payload->owner && c->written + 1 == FRAME_HEADER_BYTES + payload->len;
    struct iovec iov[2 * BATCH_FRAMES];
    fault ignored;
    if (gives_back || gather(c, iov) == 0 ||
        stream_write(&c->stream, &(struct iovec){iov->iov_base, 1}, 1, &ignored) < 0)
        return;
    stream_flush(&c->stream, &ignored);
    consume(c, 1);
    c->heartbeat.spoke_us = now_us;
}

void conns_keep_alive(loop *l)
{
    uint64_t now_us = clock_now_us();
    LIST_EACH (conn, c, &l->conns, link)
        if (!c->closed_us && heartbeat_ping_due(&c->heartbeat, now_us))
            send_one_byte(c, now_us);
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    conn *c = arg;
    if (c->closed_us) {
        linger(c);
        return;
    }
    /* If this process was held up, so may the other have been, or its bytes wait in the socket. */
    uint64_t now_us = clock_now_us();
    uint64_t pause_us = clock_pause_us(&c->ticked_us, now_us, heartbeat_period_us(&c->heartbeat));
    postpone(&c->heartbeat.heard_us, pause_us, now_us);
    if (c->stuck_us)
        postpone(&c->stuck_us, pause_us, now_us);
    if (heartbeat_silent(&c->heartbeat, now_us))
        read_some(c);
    if (!c->closed_us && c->stuck_us && now_us - c->stuck_us > c->heartbeat.timeout_us)
        write_some(c);
    if (c->closed_us)
        return;
    now_us = clock_now_us();
    bool silent = heartbeat_silent(&c->heartbeat, now_us);
    if (silent || (c->stuck_us && now_us - c->stuck_us > c->heartbeat.timeout_us)) {
        fault why;
        fault_format(&why, GKV_E_TIMEOUT, "it %s for %s (timeout)",
                     silent ? "was silent" : "read nothing",
                     text_duration(c->heartbeat.timeout_us).text);
        expel(c, &why);
    } else if (heartbeat_ping_due(&c->heartbeat, now_us)) {
        c->ping_due = true;
        conn_wake(c);
    }
}

conn *conn_new(loop *l, stream s, pool *buffers, uint64_t timeout_us)
{
    conn *c = calloc(1, sizeof *c);
    if (!c) {
        stream_close(&s);
        return NULL;
    }
    uint64_t now_us = clock_now_us();
    c->loop = l;
    c->stream = s;
    c->buffers = buffers;
    c->heartbeat = (heartbeat){timeout_us, now_us, now_us};
    c->ticked_us = now_us;
    c->reading.run = run_reading;
    c->writing.run = run_writing;
    c->rings = (polled){.look = look_at_rings, .doze = doze_on_rings};
    list_init(&c->rings.link);
    list_init(&c->reading.link);
    list_init(&c->writing.link);
    list_append(&l->conns, &c->link);
    c->readable = event_new(l->base, s.fd, EV_READ | EV_PERSIST, on_readable, c);
    c->writable = event_new(l->base, s.fd, EV_WRITE, on_writable, c);
    c->timer = event_new(l->base, -1, EV_PERSIST, on_timer, c);
    struct timeval period = timeval_from_us(max_u64(heartbeat_period_us(&c->heartbeat), 1000));
    if (c->readable && c->writable && c->timer && event_add(c->readable, NULL) == 0 &&
        event_add(c->timer, &period) == 0)
        return c;
    conn_free(c);
    return NULL;
}

void conn_attach(conn *c, endpoint end)
{
    c->end = end;
}

void conns_close(loop *l, const fault *why, uint32_t flags)
{
    LIST_EACH (conn, c, &l->conns, link)
        conn_close(c, why, flags);
}

void conns_free(loop *l, const fault *why)
{
    conns_close(l, why, CONN_QUIET);
    LIST_EACH (conn, c, &l->conns, link) {
        c->closed_us = 1; /* long ago */
        linger(c);
    }
}

void conns_close_descriptors(loop *l)
{
    LIST_EACH (conn, c, &l->conns, link)
        close(c->stream.fd);
}
