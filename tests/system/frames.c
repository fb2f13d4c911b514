/* Clients that break the protocol, while a sound one goes on with its job on the same lane. */
#include "tests/system/forwarder.h"
#include "tests/system/raw_client.h"
#include "tests/system/workers.h"
#include "wire/hello.h"

#include <stdlib.h>
#include <sys/socket.h>

static test_daemon server;
static gkv *bystander;
static int descriptors;

static void start(void)
{
    server = daemon_start(ARGV("--threads", "1", "--max-memory", "256M"));
    use_daemon(server);
    bystander = must_open("job=bystander optimizer=add");
    CHECK_OK(gkv_init(bystander, "w", ramp(SPANS_SERVERS, 1), NULL));
    descriptors = process_descriptors(server.process->pid);
    srand48(1);
}

static void check_no_harm(void)
{
    AWAIT(!process_running(server.process) ||
          process_descriptors(server.process->pid) == descriptors);
    gkv_tensor w = ramp(SPANS_SERVERS, 2);
    CHECK_OK(gkv_pushpull(bystander, "w", w, w));
    CHECK_RAMP(w, 3);
    CHECK_OK(gkv_close(bystander));
    check_servers_work();
}

TestSuite(frames, .init = start, .fini = check_no_harm, .timeout = 120);

static void send_noise(int fd, size_t len_bytes)
{
    uint8_t noise[4096];
    for (size_t i = 0; i < len_bytes; i++)
        noise[i] = (uint8_t)lrand48();
    socket_send(fd, noise, len_bytes);
}

static void hang_up(int fd)
{
    shutdown(fd, SHUT_WR);
    socket_await_close(fd);
}

Test(frames, garbage_ends_its_connection)
{
    for (int i = 0; i < 100; i++) {
        int fd = i % 2 ? raw_connect(server.port, 0) : socket_connect(server.port);
        send_noise(fd, 4096);
        socket_await_close(fd);
    }
}

Test(frames, an_oversized_frame_is_refused_before_its_payload)
{
    static const frame frames[] = {
        {FRAME_DECLARE, .len_bytes = FRAME_MAX_PAYLOAD_BYTES + 1},
        {FRAME_JOIN, .len_bytes = UINT32_MAX},
        {FRAME_PUSH, GKV_DTYPE_F32, .len_bytes = 4, .len_elems = UINT32_MAX},
        {FRAME_SET, GKV_DTYPE_F64, .len_bytes = 8, .len_elems = (1 << 29) + 1}, /* wraps to 8 */
    };
    for (size_t i = 0; i < COUNT_OF(frames); i++) {
        int fd = raw_connect(server.port, 0);
        raw_send_header(fd, frames[i]);
        socket_await_close(fd);
    }
}

Test(frames, every_type_survives_a_payload_of_noise)
{
    static const uint32_t lens[] = {0, 1, 8, 64, 4096};
    for (int type = 0; type <= FRAME_TYPE_LIMIT; type++) {
        for (size_t i = 0; i < COUNT_OF(lens); i++) {
            int fd = raw_connect(server.port, 0);
            raw_send_header(fd, (frame){(uint8_t)type, GKV_DTYPE_U8, .len_bytes = lens[i],
                                        .len_elems = lens[i], .flags = (uint32_t)lrand48()});
            send_noise(fd, lens[i]);
            hang_up(fd);
        }
    }
}

static void work(int rank UNUSED, void *options)
{
    gkv *kv = must_open(options);
    gkv_tensor w = ramp(20, 1);
    CHECK_OK(gkv_init(kv, "w", w, "optimizer=sgd lr=1 momentum=0.5 shape=4x5"));
    CHECK_OK(gkv_pushpull(kv, "w", w, w));
    CHECK_OK(gkv_configure(kv, "w", "lr=2"));
    CHECK_OK(gkv_set(kv, "w", w));
    CHECK_OK(gkv_pull(kv, "w", w));
    CHECK_OK(gkv_allreduce(kv, "loss", w, "codec=int8"));
    CHECK_OK(gkv_barrier(kv));
    CHECK_OK(gkv_delete(kv, "w"));
    CHECK_OK(gkv_close(kv));
}

/* The frames that a real worker sends in a short run. */
static reader record_a_run(void)
{
    recording *record = scratch_shared(sizeof *record);
    ranks_run(1, work, scratch_text("servers=127.0.0.1:%d", forwarder_start(server.port, record)));
    reader r = {record->bytes, record->len};
    get_bytes(&r, strlen(GREETING_MAGIC) + 1);
    get_record(&r);
    CHECK(!r.failed && r.len > 10 * FRAME_HEADER_BYTES);
    return r;
}

Test(frames, a_run_may_be_cut_off_anywhere)
{
    reader run = record_a_run();
    for (size_t len = 1; len < run.len; len += 5) {
        int fd = raw_connect(server.port, 0);
        socket_send(fd, run.data, len);
        hang_up(fd);
    }
}

Test(frames, a_run_may_be_corrupted_anywhere)
{
    reader run = record_a_run();
    uint8_t *bytes = memcpy(scratch_alloc(run.len), run.data, run.len);
    for (size_t at = 0; at < run.len; at++) {
        bytes[at] ^= lrand48() % 2 ? 0xff : 1 << lrand48() % 8;
        int fd = raw_connect(server.port, 0);
        socket_send(fd, bytes, run.len);
        hang_up(fd);
        bytes[at] = run.data[at];
    }
}
