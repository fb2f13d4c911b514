/* Both ends of a stream in shared memory, in one thread. */
#include "net/shared_link.h"

#include "math/random.h"
#include "net/stream.h"

#include <criterion/criterion.h>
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
