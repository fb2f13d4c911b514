/* Shared memory, whose other end is the input: it writes any counters and bytes, at any time. This
 * end is a pair of rings, a link, or a connection over a link. Each gives just the bytes that were
 * there, or a protocol error, and writes nothing but its own. Only plain values are lent. */
#include "net/conn.h"
#include "net/ring.h"
#include "net/shared_link.h"
#include "tests/fuzz/target.h"

#include <event2/event.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_STEPS 256
#define LEAST_RING_BYTES 64
#define RING_SIZES 12               /* up to twice what a link copies at once */
#define LEAST_LENT_BYTES (16 * KIB) /* as in conn.c */

/* As shared_link.c lays it out. */
typedef struct side {
    ring_counters written;
    _Alignas(128) _Atomic uint32_t dozing;
} side;

enum { RINGS, LINK, CONN, SUBJECTS };

/* The other end's acts come first. */
enum { SEND, RECEIVE, MOVE_COUNTER, SCRIBBLE, READ, WRITE, LOOK, HANG_UP, ACTS };

/* In the choice of a step that sends a frame, from either end. The last two are the other end's. */
enum { VALUES = 8, UNPADDED = 16, BUT_ONE_BYTE = 32 };

typedef struct step {
    uint8_t act, choice;
    uint32_t amount;
} step;

typedef struct direction {
    ring ring;      /* as this end should see it */
    uint8_t *model; /* what the ring should hold */
    writer stream;  /* the bytes that the connection has read, or is to write */
    size_t allowed; /* by the last look at the rings */
} direction;

typedef struct scene {
    reader input;
    int subject;
    size_t steps;
    uint8_t *memory;
    direction in, out;
    writer sent; /* the other end's frames */
    size_t sent_bytes;
    bool meddled, hung_up, closed;

    shared_link *link;
    uint8_t *lent_ring; /* where the link has mapped the one that it reads */
    size_t lent_bytes;  /* that this end has read, but not given back */
    int bell_fd;
    loop loop;
    pool *buffers;
    conn *conn;
    size_t parsed_bytes; /* of in.stream */
    frame next;          /* that the connection is to send, if it has a type */
} scene;

static bool next_step(scene *s, step *out)
{
    out->act = get_u8(&s->input) % ACTS;
    out->choice = get_u8(&s->input);
    out->amount = get_u32(&s->input);
    return !s->input.failed && s->steps++ < MAX_STEPS;
}

static size_t place(const direction *d, uint64_t position)
{
    return position % d->ring.size_bytes;
}

static size_t len_of(const scene *s, uint32_t amount)
{
    return amount % (2 * s->in.ring.size_bytes);
}

/* By the other end's counters, which are impossible where these exceed the ring's size. */
static uint64_t held(const scene *s)
{
    return s->in.ring.counters->written_bytes - s->in.ring.position;
}

static uint64_t room(const scene *s)
{
    return s->out.ring.counters->read_bytes + s->out.ring.size_bytes - s->out.ring.position;
}

static void fill(uint8_t *data, size_t len, size_t seed)
{
    size_t period = min_u64(len, 31);
    for (size_t i = 0; i < period; i++)
        data[i] = (uint8_t)(seed + i);
    for (size_t done = period; done < len; done *= 2)
        memcpy(data + done, data, min_u64(done, len - done));
}

/* How many of `len` bytes lie before the ring's end. */
static size_t unwrapped(const direction *d, uint64_t position, size_t len)
{
    return min_u64(len, d->ring.size_bytes - place(d, position));
}

static void store(const direction *d, uint8_t *to, uint64_t position, const uint8_t *bytes,
                  size_t len)
{
    size_t first = unwrapped(d, position, len);
    memcpy(to + place(d, position), bytes, first);
    memcpy(to, bytes + first, len - first);
}

/* Moves this end on over bytes that `in` must hold. */
static void pass(direction *d, const uint8_t *in, const uint8_t *bytes, size_t len)
{
    size_t first = unwrapped(d, d->ring.position, len);
    REQUIRE(memcmp(in + place(d, d->ring.position), bytes, first) == 0);
    REQUIRE(memcmp(in, bytes + first, len - first) == 0);
    d->ring.position += len;
}

static frame frame_of(const scene *s, step t)
{
    static const uint8_t types[] = {FRAME_PUSH, FRAME_SHARE, FRAME_BUNDLE, FRAME_RESULT};
    uint32_t len = (uint32_t)len_of(s, t.amount);
    if (!(t.choice & VALUES))
        return (frame){FRAME_REPLY, .len_bytes = len};
    len = (uint32_t)min_u64(len, PAGE_ELEMS);
    return (frame){types[t.choice >> 6], GKV_DTYPE_U8, .len_bytes = len, .len_elems = len};
}

static bool may_be_lent(const frame *f)
{
    return (f->type == FRAME_PUSH || f->type == FRAME_SHARE || f->type == FRAME_BUNDLE) &&
           f->len_bytes >= LEAST_LENT_BYTES && f->codec == 0 && !(f->flags & FLAG_ZSTD);
}

/* Returns the place of its payload. */
static uint8_t *put_header(writer *w, const frame *f)
{
    size_t len = FRAME_HEADER_BYTES + f->len_bytes;
    REQUIRE(w->capacity - w->len >= len || writer_grow(w, len));
    frame_encode(f, w->data + w->len);
    w->len += len;
    return w->data + w->len - f->len_bytes;
}

static void put_frame(writer *w, const frame *f, bool padded)
{
    uint32_t gap = (uint32_t)((0 - w->len - (size_t)2 * FRAME_HEADER_BYTES) % LENT_ALIGNMENT);
    if (padded && may_be_lent(f))
        memset(put_header(w, &(frame){FRAME_PING, .len_bytes = gap}), 0, gap);
    uint8_t *payload = put_header(w, f);
    fill(payload, f->len_bytes, w->len);
}

/* ---- The other end ---- */

static void poke(direction *d, uint64_t position, const uint8_t *bytes, size_t len)
{
    store(d, d->ring.data, position, bytes, len);
    store(d, d->model, position, bytes, len);
}

/* Sends as an honest peer would: what fits of its last frame, or of a new one. */
static void send_frame(scene *s, step t)
{
    frame f = frame_of(s, t);
    if (s->sent_bytes == s->sent.len)
        put_frame(&s->sent, &f, !(t.choice & UNPADDED));
    size_t free_end =
        min_u64(s->in.ring.position - s->lent_bytes, s->sent_bytes) + s->in.ring.size_bytes;
    size_t end = min_u64(s->sent.len - !!(t.choice & BUT_ONE_BYTE), free_end);
    poke(&s->in, s->sent_bytes, s->sent.data + s->sent_bytes, end - s->sent_bytes);
    s->in.ring.counters->written_bytes = s->sent_bytes = end;
}

static void meddle(scene *s, step t)
{
    direction *d = t.choice & 1 ? &s->out : &s->in;
    s->meddled |= t.act == MOVE_COUNTER || t.act == SCRIBBLE;
    if (t.act == SEND) {
        send_frame(s, t);
    } else if (t.act == RECEIVE) {
        s->out.ring.counters->read_bytes = s->out.ring.position;
    } else if (t.act == MOVE_COUNTER) {
        ring_counters *c = d->ring.counters;
        *(t.choice & 2 ? &c->read_bytes : &c->written_bytes) =
            d->ring.position + (uint64_t)(int32_t)t.amount;
    } else if (t.act == SCRIBBLE && t.choice & 2) {
        s->memory[(t.amount >> 8) % (2 * sizeof(side))] = (uint8_t)t.amount;
    } else if (t.act == SCRIBBLE) {
        poke(d, d->ring.position + (t.amount >> 8), &(uint8_t){(uint8_t)t.amount}, 1);
    }
}

/* ---- Rings and links ---- */

/* A ring is looked at in one step and copied in a later one, by when its counters may differ. */
static void look(scene *s)
{
    size_t size = s->in.ring.size_bytes;
    if (s->subject == LINK) {
        shared_link_await(s->link, SHARED_INPUT | SHARED_ROOM);
        REQUIRE(shared_link_ready(s->link, SHARED_INPUT) == (held(s) || s->hung_up));
        REQUIRE(shared_link_ready(s->link, SHARED_ROOM) == (room(s) ? SHARED_ROOM : 0));
        return;
    }
    REQUIRE(ring_readable(&s->in.ring) == (held(s) <= size ? (ssize_t)held(s) : -1));
    REQUIRE(ring_writable(&s->out.ring) == (room(s) <= size ? (ssize_t)room(s) : -1));
    s->in.allowed = held(s) <= size ? held(s) : 0;
    s->out.allowed = room(s) <= size ? room(s) : 0;
}

static size_t copy_by_ring(direction *d, bool writes, const struct iovec *iov, size_t len)
{
    ring r = d->ring;
    size_t done = (writes ? ring_write : ring_read)(&r, &(iov_cursor){iov, iov + 2}, d->allowed);
    REQUIRE(done == min_u64(len, d->allowed) && r.position == d->ring.position + done);
    d->allowed -= done;
    return done;
}

static size_t copy_by_link(scene *s, bool writes, const struct iovec *iov, size_t len)
{
    uint64_t most = writes ? room(s) : held(s);
    bool garbled = most > s->in.ring.size_bytes;
    fault err;
    ssize_t done = (writes ? shared_link_write : shared_link_read)(s->link, iov, 2, &err);
    if (garbled || (most == 0 && !writes && s->hung_up))
        REQUIRE(done == STREAM_CLOSED && !accepted(garbled ? GKV_E_PROTOCOL : GKV_E_LOST, &err));
    else
        REQUIRE(done == (most ? (ssize_t)min_u64(len, most) : STREAM_AGAIN));
    return done > 0 ? (size_t)done : 0;
}

/* From or to two blocks, each of just its size. */
static void copy(scene *s, step t)
{
    bool writes = t.act == WRITE;
    direction *d = writes ? &s->out : &s->in;
    size_t first = 1 + len_of(s, t.amount), len = first + t.choice;
    uint8_t *blocks[] = {malloc(first), malloc(max_u64(t.choice, 1))};
    REQUIRE(blocks[0] && blocks[1]);
    fill(blocks[0], first, s->steps);
    fill(blocks[1], t.choice, s->steps + first);
    struct iovec iov[] = {{blocks[0], first}, {blocks[1], t.choice}};

    size_t done =
        s->subject == LINK ? copy_by_link(s, writes, iov, len) : copy_by_ring(d, writes, iov, len);
    size_t parts[] = {min_u64(done, first), done - min_u64(done, first)};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        if (writes)
            store(d, d->model, d->ring.position, blocks[i], parts[i]);
        pass(d, writes ? d->ring.data : d->model, blocks[i], parts[i]);
    }
    const ring_counters *c = d->ring.counters;
    REQUIRE(done == 0 || (writes ? c->written_bytes : c->read_bytes) == d->ring.position);
    free(blocks[0]);
    free(blocks[1]);
}

static void play_copies(scene *s)
{
    for (step t; next_step(s, &t);) {
        if (t.act == READ || t.act == WRITE) {
            copy(s, t);
        } else if (t.act == LOOK) {
            look(s);
        } else if (t.act == HANG_UP && s->link) {
            shared_link_answer(s->link);
            s->hung_up = true;
        } else {
            meddle(s, t);
        }
    }
    REQUIRE(memcmp(s->out.ring.data, s->out.model, s->out.ring.size_bytes) == 0);
}

/* ---- A connection ---- */

/* Notes what it has read and checks what it has written, before the other end changes either. */
static void catch_up(scene *s)
{
    direction *in = &s->in, *out = &s->out;
    for (size_t len;
         (len = unwrapped(in, in->ring.position, s->loop.bytes_in - in->ring.position));) {
        put_bytes(&in->stream, in->model + place(in, in->ring.position), len);
        in->ring.position += len;
    }
    size_t written = s->loop.bytes_out - out->ring.position;
    if (written == 0 || s->hung_up) /* its timers have run then, and it may have sent a ping */
        return;
    REQUIRE(written <= out->ring.size_bytes && s->loop.bytes_out <= out->stream.len);
    pass(out, out->ring.data, out->stream.data + out->ring.position, written);
}

/* The next whole frame that it has read, other than a ping, or NULL. */
static const uint8_t *parse_frame(scene *s, frame *f)
{
    const writer *read = &s->in.stream;
    while (read->len - s->parsed_bytes >= FRAME_HEADER_BYTES) {
        const uint8_t *header = read->data + s->parsed_bytes;
        fault err;
        REQUIRE(frame_decode(header, f, &err) == GKV_OK);
        if (read->len - s->parsed_bytes - FRAME_HEADER_BYTES < f->len_bytes)
            break;
        s->parsed_bytes += FRAME_HEADER_BYTES + f->len_bytes;
        if (f->type != FRAME_PING)
            return header;
    }
    return NULL;
}

/* Whether it has read just the header of a frame, whose payload it can borrow once it is whole. */
static bool awaits_loan(const scene *s)
{
    frame f;
    return s->in.stream.len - s->parsed_bytes == FRAME_HEADER_BYTES &&
           frame_decode(s->in.stream.data + s->parsed_bytes, &f, &(fault){0}) == GKV_OK &&
           may_be_lent(&f) && held(s) < f.len_bytes && f.len_bytes <= s->in.ring.size_bytes / 2;
}

static bool is_lent(const scene *s, slice payload)
{
    return (uintptr_t)payload.data - (uintptr_t)s->lent_ring < 2 * s->in.ring.size_bytes;
}

/* What is lent shows all that the other end does to it, and an honest one is kept from it. */
static void check_loan(const scene *s, const frame *f, slice payload)
{
    direction then = s->in;
    then.ring.position -= payload.len;
    REQUIRE(may_be_lent(f) && !payload.owner && (uintptr_t)payload.data % LENT_ALIGNMENT == 0);
    REQUIRE(s->meddled || then.ring.counters->read_bytes == then.ring.position);
    pass(&then, then.model, payload.data, payload.len);
}

/* The other end takes a step while this one has the frame in hand. */
static gkv_status receive(void *self, const frame *f, slice *payload, uint64_t now_us, fault *err)
{
    (void)now_us, (void)err;
    scene *s = self;
    catch_up(s);
    bool lent = is_lent(s, *payload);
    step t;
    s->lent_bytes = lent ? payload->len : 0;
    if (next_step(s, &t))
        meddle(s, t);
    s->lent_bytes = 0;
    uint8_t header[FRAME_HEADER_BYTES];
    frame_encode(f, header);
    const uint8_t *expected = parse_frame(s, &(frame){0});
    REQUIRE(expected && memcmp(header, expected, sizeof header) == 0);
    REQUIRE(payload->len == f->len_bytes);
    if (lent)
        check_loan(s, f, *payload);
    if (payload->len > 0 && !(lent && s->meddled))
        REQUIRE(memcmp(payload->data, expected + sizeof header, payload->len) == 0);
    return GKV_OK;
}

static gkv_status next(void *self, frame *f, slice *payload, uint64_t now_us, fault *err)
{
    (void)now_us, (void)err;
    scene *s = self;
    if (s->next.type == 0)
        return GKV_OK;
    *f = s->next;
    s->next.type = 0;
    size_t len = f->len_bytes;
    writer *w = &s->out.stream;
    put_frame(w, f, true);
    REQUIRE(len == 0 || slice_copy(s->buffers, w->data + w->len - len, len, payload));
    return GKV_OK;
}

static void closed(void *self, const fault *why, uint64_t now_us)
{
    (void)now_us;
    scene *s = self;
    REQUIRE(!s->closed && !accepted(why->status, why));
    REQUIRE_THAT(why->status == GKV_E_PROTOCOL ? s->meddled : s->hung_up, "%s", why->message);
    s->closed = true;
}

/* As loop_turn() does, but it never waits. Every step of the input may bring more work. */
static void settle(scene *s)
{
    for (int turns = 0;; turns++) {
        REQUIRE_THAT(turns < 4 * MAX_STEPS, "the connection never comes to rest");
        LIST_EACH (polled, p, &s->loop.polling, link)
            p->look(p);
        if (list_empty(&s->loop.tasks))
            break;
        loop_run_tasks(&s->loop);
        if (!s->closed)
            catch_up(s);
    }
    if (s->closed)
        return;
    REQUIRE(!s->hung_up && !parse_frame(s, &(frame){0}) && (held(s) == 0 || awaits_loan(s)));
    REQUIRE(s->meddled || s->in.ring.counters->read_bytes == s->in.ring.position);
    REQUIRE(s->out.ring.position == s->out.stream.len || room(s) == 0);
}

static void write_frame(scene *s, step t)
{
    s->next = frame_of(s, t);
    if (!s->closed)
        conn_wake(s->conn);
}

static void play_conn(scene *s)
{
    static const endpoint_ops ops = {.receive = receive, .next = next, .closed = closed};
    struct event_base *base = event_base_new();
    REQUIRE(base && (s->buffers = pool_new()));
    loop_init(&s->loop, base);
    shared_link_borrow(s->link, 0, &s->lent_ring, &(fault){0});
    stream shared = {.fd = s->bell_fd, .within_host = true, .shared = s->link};
    REQUIRE((s->conn = conn_new(&s->loop, shared, s->buffers, UINT32_MAX)));
    conn_attach(s->conn, (endpoint){&ops, s});

    write_frame(s, (step){WRITE}); /* from here on it is awake, and needs no bell */
    settle(s);
    for (step t; next_step(s, &t);) {
        meddle(s, t);
        if (t.act == WRITE)
            write_frame(s, t);
        if (t.act == HANG_UP && !s->closed) {
            s->hung_up = true;
            REQUIRE(eventfd_write(s->bell_fd, 1) == 0);
            event_base_loop(base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
        }
        if (t.act >= READ)
            settle(s);
    }
    s->hung_up = true;
    conns_free(&s->loop, &(fault){.status = GKV_E_LOST, .message = "the input has ended"});
    pool_free(s->buffers);
    event_base_free(base);
}

/* ---- The target ---- */

static void direction_init(direction *d, uint8_t *memory, size_t ring_bytes, size_t writer_side)
{
    uint8_t *data = memory + shared_link_bytes(0) + writer_side * ring_bytes;
    d->ring = (ring){&((side *)memory)[writer_side].written, data, ring_bytes};
    REQUIRE((d->model = calloc(1, ring_bytes)));
}

static void direction_fini(direction *d)
{
    free(d->model);
    writer_fini(&d->stream);
}

static void run(reader input)
{
    int subject = get_u8(&input) % SUBJECTS;
    bool is_server = get_u8(&input) & 1;
    size_t ring_bytes = (size_t)LEAST_RING_BYTES << get_u8(&input) % RING_SIZES;
    if (subject != RINGS)
        ring_bytes = max_u64(ring_bytes, (size_t)getpagesize());
    size_t bytes = shared_link_bytes(ring_bytes);
    int memory_fd = memfd_create("rings", MFD_CLOEXEC);
    REQUIRE(ftruncate(memory_fd, (off_t)bytes) == 0);

    /* The bell is no socket, so to answer it is to find that the other end has gone. */
    scene s = {.input = input, .subject = subject, .bell_fd = eventfd(0, EFD_CLOEXEC)};
    s.memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, 0);
    REQUIRE(s.memory != MAP_FAILED && s.bell_fd >= 0);
    if (subject != RINGS)
        REQUIRE((s.link = shared_link_new(memory_fd, ring_bytes, s.bell_fd, is_server)));
    direction_init(&s.in, s.memory, ring_bytes, is_server);
    direction_init(&s.out, s.memory, ring_bytes, !is_server);

    if (subject == CONN) {
        play_conn(&s);
    } else {
        play_copies(&s);
        shared_link_free(s.link);
        close(s.bell_fd);
    }
    REQUIRE(memcmp(s.in.ring.data, s.in.model, ring_bytes) == 0);
    direction_fini(&s.in);
    direction_fini(&s.out);
    writer_fini(&s.sent);
    munmap(s.memory, bytes);
    close(memory_fd);
}

static void put_step(writer *w, step t)
{
    put_u8(w, t.act);
    put_u8(w, t.choice);
    put_u32(w, t.amount);
}

/* Honest traffic that goes round the rings, and then one ending. */
static void sow_traffic(sow_fn *sow, uint8_t subject, uint8_t size, step ending)
{
    static const uint8_t acts[] = {SEND, LOOK, READ, WRITE, RECEIVE};
    writer w = {0};
    put_bytes(&w, (uint8_t[]){subject, size / 2 % 2, size}, 3);
    for (int round = 0; round < 5; round++) {
        if (round == 4)
            put_step(&w, ending);
        for (size_t i = round == 4; i < COUNT_OF(acts); i++)
            put_step(&w, (step){acts[i], 5, (uint32_t)(LEAST_RING_BYTES << size) * 5 / 8});
    }
    sow_writer(sow, &w);
}

/* Values that are lent all round the ring, and an ending while the last are a byte short. */
static void sow_loans(sow_fn *sow, uint8_t size, step ending)
{
    writer w = {0};
    put_bytes(&w, (uint8_t[]){CONN, size % 2, size}, 3);
    for (uint32_t round = 0; round < 6; round++) {
        uint8_t choice = (uint8_t)(VALUES | round % 3 << 6);
        uint32_t len = ((uint32_t)LEAST_RING_BYTES << size) * 3 / 8 + round;
        put_step(&w, (step){SEND, choice | BUT_ONE_BYTE, len});
        put_step(&w, (step){WRITE, choice, len});
        put_step(&w, round < 5 ? (step){SEND} : ending);
        put_step(&w, (step){READ});
        put_step(&w, round == 4 ? (step){SCRIBBLE, 0, UINT32_MAX} : (step){RECEIVE});
    }
    sow_writer(sow, &w);
}

static void seed(sow_fn *sow)
{
    for (uint8_t size = 1; size < RING_SIZES; size += 5) {
        uint32_t too_many = ((uint32_t)LEAST_RING_BYTES << size) + 1;
        const step endings[] = {
            {HANG_UP},
            {MOVE_COUNTER, 0, 100}, /* bytes that were never sent */
            {MOVE_COUNTER, 0, too_many},
            {MOVE_COUNTER, 0, UINT32_MAX}, /* fewer than were read */
            {MOVE_COUNTER, 3, 1},          /* more read than were written */
            {MOVE_COUNTER, 3, -too_many},
            {SCRIBBLE, 2, 0x7ff},
        };
        for (int subject = 0; subject < SUBJECTS; subject++)
            for (size_t i = 0; i < COUNT_OF(endings); i++)
                sow_traffic(sow, (uint8_t)subject, size, endings[i]);
        for (size_t i = 0; size == RING_SIZES - 1 && i < COUNT_OF(endings); i++)
            sow_loans(sow, size, endings[i]);
    }
}

const fuzz_target fuzz_shared_memory = {"shared_memory", run, seed};
