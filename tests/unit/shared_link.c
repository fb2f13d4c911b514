/* Both ends of a stream in shared memory, in one thread. */
#include "net/shared_link.h"

#include "math/random.h"
#include "net/conn.h"

#include <criterion/criterion.h>
#include <event2/event.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define RING_BYTES MIN_RING_BYTES
#define MOST_BYTES (3 * RING_BYTES)

static shared_link *server, *client;
static int bells[2];
static uint8_t *memory, bytes[MOST_BYTES];
static fault err;

static void link_up(void)
{
    int fd = memfd_create("test", 0);
    cr_assert(ftruncate(fd, (off_t)shared_link_bytes(RING_BYTES)) == 0);
    cr_assert(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, bells) == 0);
    server = shared_link_new(fd, RING_BYTES, bells[0], true);
    client = shared_link_new(fd, RING_BYTES, bells[1], false);
    memory = mmap(NULL, shared_link_bytes(RING_BYTES), PROT_WRITE, MAP_SHARED, fd, 0);
    cr_assert(server && client && memory != MAP_FAILED);
    close(fd);
}

static void link_down(void)
{
    shared_link_free(server);
    shared_link_free(client);
}

TestSuite(shared_link, .init = link_up, .fini = link_down, .timeout = 60);

static uint64_t draw(uint64_t below)
{
    static uint64_t count;
    return random_mix(++count) % below;
}

/* Moves the first `len` of `bytes`, as two buffers. */
static ssize_t move(ssize_t (*how)(shared_link *, const struct iovec *, int, fault *),
                    shared_link *end, size_t len)
{
    size_t split = draw(len + 1);
    return how(end, (struct iovec[]){{bytes, split}, {bytes + split, len - split}}, 2, &err);
}

static size_t count_bells(int fd)
{
    char heard[16];
    ssize_t got = recv(fd, heard, sizeof heard, 0);
    return got < 0 ? 0 : (size_t)got;
}

Test(shared_link, carries_bytes_in_order_and_as_many_as_fit)
{
    uint64_t written = 0, taken = 0;
    for (int turn = 0; turn < 600; turn++) {
        size_t len = 1 + draw(draw(2) ? 100 : MOST_BYTES);
        bool writes = draw(2);
        size_t due = min_u64(len, writes ? RING_BYTES - (written - taken) : written - taken);
        for (size_t i = 0; writes && i < due; i++)
            bytes[i] = (uint8_t)random_mix(written++);
        ssize_t moved =
            writes ? move(shared_link_write, client, len) : move(shared_link_read, server, len);
        cr_assert_eq(moved, due ? (ssize_t)due : STREAM_AGAIN);
        size_t wrong = 0;
        for (size_t i = 0; !writes && i < due; i++)
            wrong += bytes[i] != (uint8_t)random_mix(taken++);
        cr_assert_eq(wrong, 0);
    }
    cr_assert_gt(taken, 20 * RING_BYTES);
    cr_assert_eq(move(shared_link_read, client, 1), STREAM_AGAIN);
}

Test(shared_link, an_end_is_rung_once_and_only_for_what_it_awaits)
{
    move(shared_link_write, client, 10);
    move(shared_link_write, client, 10);
    cr_assert_eq(count_bells(bells[0]), 1);
    move(shared_link_read, server, 1);
    cr_assert_eq(count_bells(bells[1]), 0);

    shared_link_await(server, 0);
    move(shared_link_write, client, MOST_BYTES);
    cr_assert_eq(count_bells(bells[0]), 0);
    cr_assert_eq(shared_link_ready(client, SHARED_INPUT | SHARED_ROOM), 0);

    shared_link_await(client, SHARED_INPUT | SHARED_ROOM);
    move(shared_link_read, server, 1);
    move(shared_link_read, server, 1);
    cr_assert_eq(count_bells(bells[1]), 1);
    cr_assert_eq(shared_link_ready(client, SHARED_INPUT | SHARED_ROOM), SHARED_ROOM);
}

Test(shared_link, the_last_words_are_read_before_the_end)
{
    move(shared_link_write, client, 10);
    close(bells[1]);
    shared_link_answer(server);
    shared_link_answer(server);
    cr_assert_eq(move(shared_link_read, server, 100), 10);
    cr_assert_eq(move(shared_link_read, server, 100), STREAM_CLOSED);
    cr_assert_eq(err.status, GKV_E_LOST);
}

Test(shared_link, whatever_is_written_over_its_counters_an_end_stays_within_bounds)
{
    size_t refusals = 0, moves = 0;
    for (int turn = 0; turn < 5000; turn++) {
        uint64_t lie = draw(2) ? draw(UINT64_MAX) : draw(4 * RING_BYTES);
        memcpy(memory + 128 * draw(6), &lie, sizeof lie);
        size_t len = 1 + draw(MOST_BYTES);
        ssize_t moved = move(draw(2) ? shared_link_read : shared_link_write, server, len);
        cr_assert_leq(moved, (ssize_t)min_u64(len, RING_BYTES));
        cr_assert(moved != STREAM_CLOSED || err.status == GKV_E_PROTOCOL);
        refusals += moved == STREAM_CLOSED;
        moves += moved > 0;
    }
    cr_assert(refusals > 0 && moves > 0);
}

/* ---- Lending ---- */

#define LENT_BYTES (RING_BYTES * 3 / 8)

Test(shared_link, lends_in_one_piece_what_wraps_around)
{
    cr_assert(!shared_link_can_lend(server, RING_BYTES / 2 + 1));
    for (int turn = 0; turn < 8; turn++) {
        for (size_t i = 0; i < LENT_BYTES; i++)
            bytes[i] = (uint8_t)draw(256);
        move(shared_link_write, client, LENT_BYTES);
        uint8_t *lent;
        cr_assert(shared_link_can_lend(server, LENT_BYTES));
        cr_assert_eq(shared_link_borrow(server, LENT_BYTES, &lent, &err), LENT_BYTES);
        cr_assert(memcmp(lent, bytes, LENT_BYTES) == 0);
        shared_link_give_back(server, LENT_BYTES);
    }
    move(shared_link_write, client, 1);
    move(shared_link_read, server, 1);
    cr_assert(!shared_link_can_lend(server, LENT_BYTES));
}

Test(shared_link, a_loan_is_no_input_until_it_is_whole_and_no_room_until_it_is_back)
{
    uint8_t *lent;
    move(shared_link_write, client, LENT_BYTES - 1);
    cr_assert_eq(shared_link_borrow(server, LENT_BYTES, &lent, &err), STREAM_AGAIN);
    cr_assert_eq(shared_link_ready(server, SHARED_INPUT), 0);
    move(shared_link_write, client, MOST_BYTES);
    cr_assert_eq(shared_link_ready(server, SHARED_INPUT), SHARED_INPUT);

    shared_link_await(client, SHARED_ROOM);
    cr_assert_eq(shared_link_borrow(server, LENT_BYTES, &lent, &err), LENT_BYTES);
    cr_assert_eq(move(shared_link_write, client, 1), STREAM_AGAIN);
    shared_link_give_back(server, LENT_BYTES);
    cr_assert_eq(count_bells(bells[1]), 1);
    cr_assert_eq(move(shared_link_write, client, MOST_BYTES), LENT_BYTES);
}

/* ---- Connections that borrow ---- */

#define PATIENT_US 60000000

typedef struct party {
    conn *conn;
    size_t to_send, received, lent;
    bool hangs_up; /* with its first frame in hand */
    fault end;
} party;

static loop events;
static pool *buffers;

/* Small ones in between would put the large ones out of alignment. */
static frame nth_push(size_t n)
{
    uint32_t len = (uint32_t)(n % 2 ? LENT_BYTES + n : n);
    return (frame){FRAME_PUSH, GKV_DTYPE_U8, .len_bytes = len, .len_elems = len, .key = n};
}

static gkv_status next(void *self, frame *f, slice *payload, uint64_t now_us, fault *why)
{
    (void)now_us, (void)why;
    party *p = self;
    if (p->to_send > 0) {
        *f = nth_push(p->to_send--);
        *payload = (slice){.data = bytes + f->key, .len = f->len_bytes};
    }
    return GKV_OK;
}

static gkv_status receive(void *self, const frame *f, slice *payload, uint64_t now_us, fault *why)
{
    (void)now_us, (void)why;
    party *p = self;
    if (p->hangs_up)
        conn_close(p->conn, &(fault){GKV_E_ABORTED, "enough"}, CONN_QUIET);
    cr_assert(payload->len == nth_push(f->key).len_bytes);
    cr_assert(memcmp(payload->data, bytes + f->key, payload->len) == 0);
    p->received++;
    p->lent += !payload->owner && payload->len >= LENT_BYTES &&
               (uintptr_t)payload->data % LENT_ALIGNMENT == 0;
    return GKV_OK;
}

static void closed(void *self, const fault *why, uint64_t now_us)
{
    (void)now_us;
    ((party *)self)->end = *why;
}

/* Hands the server's link or the client's over to a connection. */
static void connect_party(party *p, shared_link **link, uint64_t timeout_us)
{
    static const endpoint_ops ops = {.receive = receive, .next = next, .closed = closed};
    stream s = {.fd = bells[link == &client], .within_host = true, .shared = *link};
    *link = NULL;
    p->conn = conn_new(&events, s, buffers, timeout_us);
    conn_attach(p->conn, (endpoint){&ops, p});
    conn_wake(p->conn);
}

/* The client sends the header of an aligned push, and all but a byte of its payload. */
static void send_most_of_a_push(void)
{
    uint8_t start[3 * LENT_ALIGNMENT] = {0};
    uint8_t *header = start + sizeof start - FRAME_HEADER_BYTES;
    frame push = nth_push(1);
    frame_encode(&(frame){FRAME_PING, .len_bytes = (uint32_t)(header - start) - FRAME_HEADER_BYTES},
                 start);
    frame_encode(&push, header);
    shared_link_write(client, (struct iovec[]){{start, sizeof start}, {bytes + 1, LENT_BYTES}}, 2,
                      &err);
    while (events.bytes_in < sizeof start)
        loop_turn(&events);
    cr_assert_eq(events.bytes_in, sizeof start);
}

static void loop_up(void)
{
    link_up();
    loop_init(&events, event_base_new());
    buffers = pool_new();
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)draw(256);
}

static void loop_down(void)
{
    cr_assert(list_empty(&events.conns));
    pool_free(buffers);
    event_base_free(events.base);
    link_down();
}

static void run_until_all_have_gone(void)
{
    while (!list_empty(&events.conns))
        loop_turn(&events);
}

TestSuite(lending, .init = loop_up, .fini = loop_down, .timeout = 30);

Test(lending, large_pushes_arrive_in_place_in_both_directions_at_once)
{
    party a = {.to_send = 100}, b = a;
    connect_party(&a, &server, PATIENT_US);
    connect_party(&b, &client, PATIENT_US);
    while (a.received < 100 || b.received < 100)
        loop_turn(&events);
    /* One that has barely begun when the ring is full is copied. */
    cr_assert(a.lent >= 25 && b.lent >= 25, "%zu and %zu of 50", a.lent, b.lent);
    conns_free(&events, &(fault){GKV_E_LOST, "done"});
}

Test(lending, a_payload_outlasts_the_connection_that_is_closed_over_it)
{
    party a = {.hangs_up = true}, b = {.to_send = 99};
    connect_party(&a, &server, PATIENT_US);
    connect_party(&b, &client, PATIENT_US);
    run_until_all_have_gone();
    cr_assert(a.received == 1 && a.lent == 1 && b.end.status == GKV_E_LOST);
}

Test(lending, the_last_byte_wakes_the_borrower)
{
    party a = {0};
    connect_party(&a, &server, PATIENT_US);
    send_most_of_a_push();
    LIST_EACH (polled, p, &events.polling, link) {
        loop_forget(&events, p);
        p->doze(p);
    }
    cr_assert(!loop_busy(&events));
    count_bells(bells[0]);
    shared_link_write(client, &(struct iovec){bytes + 1 + LENT_BYTES, 1}, 1, &err);
    close(bells[1]);
    cr_assert_eq(count_bells(bells[0]), 1);
    run_until_all_have_gone();
    cr_assert_eq(a.lent, 1);
}

Test(lending, a_peer_that_dies_in_mid_frame_is_lost)
{
    party a = {0};
    connect_party(&a, &server, PATIENT_US);
    send_most_of_a_push();
    close(bells[1]);
    run_until_all_have_gone();
    cr_assert(a.received == 0 && a.end.status == GKV_E_LOST, "%s", a.end.message);
}

Test(lending, a_peer_that_stops_in_mid_frame_times_out)
{
    party a = {0};
    connect_party(&a, &server, 50000);
    send_most_of_a_push();
    while (a.end.status == GKV_OK)
        loop_turn(&events);
    cr_assert(a.received == 0 && a.end.status == GKV_E_TIMEOUT, "%s", a.end.message);
    close(bells[1]);
    run_until_all_have_gone();
}
