/* Corners into which the simulator has run, set up so that they need no luck. */
#include "tests/system/raw_client.h"
#include "tests/system/workers.h"
#include "wire/messages.h"

#include <unistd.h>

TestSuite(corners, .timeout = 120);

TEST_RANKS(corners, a_held_push_of_an_empty_tensor_counts, 2, NULL)
{
    gkv_tensor empty = GKV_F32(NULL, 0);
    CHECK_OK(gkv_init(kv, "w", empty, NULL));
    for (int round = 0; round < 2 && rank == 0; round++)
        CHECK_OK(gkv_push(kv, "w", empty));
    CHECK_OK(gkv_barrier(kv));
    for (int round = 0; round < 2 && rank == 1; round++)
        CHECK_OK(gkv_push(kv, "w", GKV_NO_TENSOR));
    gkv_request *pull;
    CHECK_OK(gkv_execute(kv, OP(GKV_PULL, .key = "w", .out = empty), 1, &pull));
    CHECK(gkv_request_result(pull, 0)->version == 2);
    gkv_request_free(pull);
}

/* A skipped round leaves 'a' a version behind. Then a batch reaches 'a' but waits for 'b'. */
static void write_half_a_batch(int rank, void *arg UNUSED)
{
    gkv *kv = must_open("job=j");
    gkv_tensor a = ramp(10, 1), b = ramp(10, 1);
    CHECK_OK(gkv_init(kv, "a", a, NULL));
    CHECK_OK(gkv_init(kv, "b", b, NULL));
    gkv_op pushes[] = {{GKV_PUSH, GKV_SKIP, "a", .in = a}, {GKV_PUSH, .key = "b", .in = b}};
    CHECK_OK(gkv_execute(kv, pushes, 2, NULL));
    if (rank == 0) {
        CHECK_OK(gkv_push(kv, "b", b));
        gkv_op sets[] = {{GKV_SET, .key = "a", .in = ramp(10, 7)},
                         {GKV_SET, .key = "b", .in = ramp(10, 7)}};
        CHECK_OK(gkv_execute(kv, sets, 2, NULL));
    } else {
        gkv *impatient = must_open("job=j role=observer stall_warning=100ms");
        gkv_op pulls[] = {{GKV_PULL, .key = "a", .out = a}, {GKV_PULL, .key = "b", .out = b}};
        CHECK_OK(gkv_execute(impatient, OP(GKV_PULL, GKV_NEWER, "a", .out = a), 1, NULL));
        CHECK_STATUS(gkv_execute(impatient, pulls, 2, NULL), GKV_E_DATA);
        CHECK_OK(gkv_close(impatient));

        CHECK_OK(gkv_push(kv, "b", b));
        CHECK_OK(gkv_execute(kv, OP(GKV_PULL, GKV_NEWER, "b", .out = b, .newer_than = 2), 1, NULL));
        CHECK_OK(gkv_execute(kv, pulls, 2, NULL));
        CHECK_RAMP(a, 7);
        CHECK_RAMP(b, 7);
    }
    CHECK_OK(gkv_close(kv));
}

Test(corners, equal_versions_do_not_hide_half_a_batch)
{
    use_servers(1);
    ranks_run(2, write_half_a_batch, NULL);
}

/* Rank 0's set reaches 'a' but waits for 'b', which to rank 1 is as if it had died half way. */
static void pull_half_a_batch_and_push(int rank, void *arg UNUSED)
{
    gkv *kv = must_open("on_loss=continue");
    gkv_tensor a = ramp(10, 1), b = ramp(10, 1);
    CHECK_OK(gkv_init(kv, "a", a, NULL));
    CHECK_OK(gkv_init(kv, "b", b, NULL));
    gkv_op sets[] = {{GKV_SET, .key = "a", .in = ramp(10, 7)},
                     {GKV_SET, .key = "b", .in = ramp(10, 7)}};
    gkv_op pulls[] = {{GKV_PULL, .key = "a", .out = a}, {GKV_PULL, .key = "b", .out = b}};
    gkv_request *batch;
    if (rank == 0) {
        CHECK_OK(gkv_push(kv, "b", b));
        CHECK_OK(gkv_submit(kv, sets, 2, &batch));
        CHECK_OK(gkv_push(kv, "a", ramp(10, 1)));
        CHECK_OK(finish(batch));
    } else {
        CHECK_OK(gkv_execute(kv, OP(GKV_PULL, GKV_NEWER, "a", .out = a), 1, NULL));
        CHECK_OK(gkv_submit(kv, pulls, 2, &batch));
        CHECK_OK(gkv_push(kv, "a", ramp(10, 1)));
        CHECK_OK(finish(batch));
        CHECK_RAMP(a, 7);
        CHECK_OK(gkv_push(kv, "b", b));
    }
    CHECK_OK(gkv_close(kv));
}

Test(corners, a_repeated_pull_does_not_fall_behind_the_next_push)
{
    use_servers(1);
    ranks_run(2, pull_half_a_batch_and_push, NULL);
}

Test(corners, a_failure_on_any_lane_outlasts_a_restart)
{
    static const char *const keys[] = {"a", "b", "c", "d"}; /* each in a job of its name */
    const char *const *flags = ARGV("--threads", "4", "--data-dir", scratch_path("data"));
    test_daemon first = daemon_start(flags);
    use_daemon(first);
    gkv_tensor w = ramp(10, 0);
    for (int i = 0; i < 4; i++) {
        gkv *kv = must_open(scratch_text("job=%s log=off", keys[i]));
        CHECK_OK(gkv_init(kv, keys[i], ramp(10, 1), "optimizer=add"));
        CHECK_OK(gkv_checkpoint(kv, NULL, 0, 0, NULL));
        CHECK_OK(gkv_pushpull(kv, keys[i], ramp(10, 1), w));
        gkv_abort(kv, "it went wrong");
        gkv_close(kv);
    }
    process_stop(first.process);

    use_daemon(daemon_start(flags));
    for (int i = 0; i < 4; i++) {
        gkv *kv = must_open(scratch_text("job=%s log=off", keys[i]));
        CHECK_OK(gkv_pull(kv, keys[i], w));
        CHECK_RAMP(w, 1);
        CHECK_OK(gkv_close(kv));
    }
}

/* Sends a frame, and waits for a REPLY. */
static void ask(int fd, frame f, writer *body)
{
    uint8_t bytes[1024];
    f.len_bytes = (uint32_t)body->len;
    CHECK(raw_send_header(fd, f) && socket_send(fd, body->data, body->len));
    writer_fini(body);
    *body = (writer){0};
    raw_receive_frame(fd, bytes, sizeof bytes);
    CHECK(frame_decode(bytes, &f, &(fault){0}) == GKV_OK && f.type == FRAME_REPLY);
}

/* Of a key on a server of two lanes, makes only the part that is not at home. */
static void make_half_a_key(int port, const char *name, uint64_t len, const char *options)
{
    uint64_t id = key_id(name);
    seat at = {0, 1, !(id >> 32 & 1), 2};
    int fd = raw_connect(port, at.lane);
    writer w = {0};
    put_entry(&w, &(entry){"j", .seat = at});
    ask(fd, (frame){FRAME_ENTER, .call = 1}, &w);

    part_info info = {name, len / 2, len / 2, .birth = 1};
    spec_draft draft = {0};
    fault err;
    CHECK(spec_draft_parse(&draft, options, &err) == GKV_OK &&
          spec_resolve(&info.spec, GKV_DTYPE_F32, len, &draft, NULL, &err) == GKV_OK);
    put_part_info(&w, &info);
    ask(fd, (frame){FRAME_CREATE, .key = id}, &w);
    put_bytes(&w, ramp(info.len + 1, 1).data, info.len * sizeof(float));
    ask(fd,
        (frame){FRAME_SET, GKV_DTYPE_F32, .flags = FLAG_FIRST, .len_elems = (uint32_t)info.len,
                .key = id, .offset = info.first},
        &w);
    close(fd);
}

Test(corners, half_made_keys_do_not_spoil_a_save)
{
    const char *const *flags = ARGV("--threads", "2", "--data-dir", scratch_path("data"));
    test_daemon first = daemon_start(flags);
    use_daemon(first);
    gkv *kv = must_open("job=j");
    CHECK_OK(gkv_init(kv, "whole", ramp(10, 1), NULL));
    CHECK_OK(gkv_close(kv));
    make_half_a_key(first.port, "dense", (uint64_t)2 * PAGE_ELEMS, "");
    make_half_a_key(first.port, "table", 0, "dim=10");
    make_half_a_key(first.port, "shrunk", (uint64_t)2 * PAGE_ELEMS, "");
    kv = must_open("job=j");
    CHECK_OK(gkv_init(kv, "shrunk", ramp(10, 2), NULL)); /* fits its home, and leaves the half */
    CHECK_OK(gkv_close(kv));
    process_stop(first.process);

    use_daemon(daemon_start(flags));
    kv = must_open("job=j role=observer");
    gkv_tensor out = ramp(10, 0);
    CHECK_OK(gkv_pull(kv, "whole", out));
    CHECK_RAMP(out, 1);
    CHECK_OK(gkv_pull(kv, "shrunk", out));
    CHECK_RAMP(out, 2);
    CHECK_STATUS(gkv_pull(kv, "dense", out), GKV_E_NOT_FOUND);
    CHECK_STATUS(gkv_pull_rows(kv, "table", NULL, 0, GKV_F32(NULL, 0)), GKV_E_NOT_FOUND);
    CHECK_OK(gkv_close(kv));
}

Test(corners, a_key_keeps_its_parts_until_its_home_has_deleted_it)
{
    test_daemon servers[] = {daemon_start(ARGV("--threads", "1")),
                             daemon_start(ARGV("--threads", "1"))};
    const char *options =
        scratch_text("job=j servers=%s,%s", servers[0].address, servers[1].address);
    CHECK(key_id("z") % 2 == 0 && key_id("t") % 2 == 1); /* their homes */
    gkv *kv = must_open(options);
    gkv_tensor some = ramp(10, 1);
    CHECK_OK(gkv_init(kv, "z", ramp(SPANS_SERVERS, 1), NULL));
    CHECK_OK(gkv_init(kv, "t", some, NULL));
    CHECK_OK(gkv_set(kv, "t", some)); /* a first write waits for every server */
    gkv *observer = must_open(scratch_text("%s role=observer", options));
    gkv_op read_end = {GKV_PULL, GKV_RANGE, "z", .out = some, .first = SPANS_SERVERS - 10};
    CHECK_OK(gkv_execute(observer, &read_end, 1, NULL));

    process_freeze(servers[0].process);
    gkv_request *deletion = must_submit(kv, OP(GKV_DELETE, .key = "z"));
    CHECK_OK(gkv_pull(kv, "t", some)); /* behind whatever went to the other server */
    CHECK_OK(gkv_execute(observer, &read_end, 1, NULL));
    process_thaw(servers[0].process);
    CHECK_OK(finish(deletion));
    CHECK_STATUS(gkv_execute(observer, &read_end, 1, NULL), GKV_E_NOT_FOUND);
    CHECK_OK(gkv_close(observer));
    CHECK_OK(gkv_close(kv));
}

static void broadcast_from_one_who_leaves(int rank, void *arg UNUSED)
{
    gkv *kv = must_open("on_loss=continue");
    gkv_tensor data = ramp(SPANS_SERVERS, 1);
    if (rank > 0) {
        CHECK_STATUS(gkv_broadcast(kv, "news", data, 0), GKV_E_LOST);
        CHECK_NAMES_RANK(gkv_error(), 0);
        ramp_fill(data, 1);
        CHECK_OK(gkv_allreduce(kv, "sum", data, NULL));
        CHECK_RAMP(data, 2);
    }
    CHECK_OK(gkv_close(kv));
}

Test(corners, a_run_that_continues_outlives_a_broadcasts_root)
{
    use_servers(2);
    ranks_run(3, broadcast_from_one_who_leaves, NULL);
}
