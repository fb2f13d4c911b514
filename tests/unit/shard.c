/* Orders of events that real ranks bring about only by chance, given to a shard frame by frame. */
#include "shard/shard.h"

#include "tests/support/support.h"
#include "wire/messages.h"

TestSuite(shard, .timeout = 60);

enum { RANKS = 2, NEWCOMER = RANKS };

static shard *server;
static endpoint ranks[RANKS + 1];
static uint64_t now_us, last_tag;

static void ignore_wake(void *arg)
{
    (void)arg;
}

/* Finishes `body`. */
static void say(int rank, frame f, writer *body)
{
    slice payload;
    fault err;
    CHECK(slice_copy(shard_pool(server), body->data, body->len, &payload));
    writer_fini(body);
    f.len_bytes = (uint32_t)payload.len;
    CHECK_THAT(ranks[rank].ops->receive(ranks[rank].self, &f, &payload, ++now_us, &err) == GKV_OK,
               "%s", err.message);
    slice_drop(&payload);
}

/* Takes all that waits for the rank, and counts the results. */
static int count_results(int rank)
{
    for (int count = 0;;) {
        frame f = {0};
        slice payload = {0};
        CHECK(ranks[rank].ops->next(ranks[rank].self, &f, &payload, now_us, &(fault){0}) == GKV_OK);
        slice_drop(&payload);
        CHECK(f.type != FRAME_REFUSAL && f.type != FRAME_FAIL);
        if (f.type == 0)
            return count;
        count += f.type == FRAME_RESULT;
        last_tag = f.type == FRAME_RESULT ? f.batch : last_tag;
    }
}

static void connect_rank(int rank)
{
    visitor client = {&(hello){WIRE_VERSION}, &(grant){.role = GRANT_WRITE, .jobs = "*"}, "here",
                      .wake = ignore_wake};
    CHECK(shard_connect(server, &client, &ranks[rank]));
}

static void enter(int rank)
{
    connect_rank(rank);
    writer body = {0};
    put_entry(&body,
              &(entry){"job", 1, (uint32_t)rank, RANKS, {0, 1, 0, 1}, .on_loss = ON_LOSS_CONTINUE});
    say(rank, (frame){FRAME_ENTER, .call = 1}, &body);
}

static void apply(int rank, uint64_t last_id)
{
    connect_rank(rank);
    writer body = {0};
    entry wish = {"job", 0, RANK_ANY, 1, {0, 1, 0, 1}, .on_loss = ON_LOSS_CONTINUE};
    put_application(&body, &(application){wish, 1, 1000000, 1000000, "", .last_id = last_id});
    say(rank, (frame){FRAME_JOIN, .call = 1}, &body);
}

/* Of run 0 while the rank has no answer. */
static admission take_admission(int rank)
{
    frame f = {0};
    slice payload = {0};
    admission place = {0};
    CHECK(ranks[rank].ops->next(ranks[rank].self, &f, &payload, now_us, &(fault){0}) == GKV_OK);
    CHECK(f.type == 0 ||
          get_admission(&(reader){payload.data, payload.len}, &place, &(fault){0}) == GKV_OK);
    slice_drop(&payload);
    return place;
}

static void hang_up(int rank)
{
    ranks[rank].ops->closed(ranks[rank].self, &(fault){GKV_E_LOST}, ++now_us);
}

static key_spec floats(uint64_t len)
{
    key_spec spec;
    CHECK(spec_resolve(&spec, GKV_DTYPE_F32, len, &(spec_draft){0}, NULL, &(fault){0}) == GKV_OK);
    return spec;
}

static void send_value(int rank, frame f)
{
    writer body = {0};
    put_bytes(&body, &(float){1}, sizeof(float));
    f.dtype = GKV_DTYPE_F32;
    f.len_elems = 1;
    say(rank, f, &body);
}

static uint64_t create_key(const char *name)
{
    uint64_t id = key_id(name);
    writer body = {0};
    put_part_info(&body, &(part_info){name, .len = 1, .spec = floats(1)});
    say(0, (frame){FRAME_DECLARE, .key = id}, &body);
    send_value(0, (frame){FRAME_SET, .flags = FLAG_FIRST, .key = id});
    say(0, (frame){FRAME_COMMIT, .key = id}, &(writer){0});
    return id;
}

static void call_barrier(int rank)
{
    key_spec spec = floats(0);
    writer body = {0};
    put_collective(
        &body, &(collective){"", .kind = COLLECTIVE_BARRIER, .pair = {RANK_ANY, RANK_ANY}}, &spec);
    say(rank, (frame){FRAME_OPEN, .flags = FLAG_HOME, .key = FENCE_ID}, &body);
    say(rank, (frame){FRAME_PUSH, .flags = FLAG_FIRST | FLAG_EMPTY, .key = FENCE_ID}, &(writer){0});
}

Test(shard, a_barrier_passes_when_a_loss_closes_the_clipped_round_that_held_it)
{
    server = shard_new(&(shard_config){kernels_best(), &(logger){0}}, 0);
    enter(0);
    enter(1);
    uint64_t key = create_key("w");
    frame push = {FRAME_PUSH, .flags = FLAG_FIRST | FLAG_CLIP, .key = key, .weight = 1};
    call_barrier(1);
    send_value(1, push);
    send_value(0, push);
    call_barrier(0);
    say(0, (frame){FRAME_CLIP, .key = key, .divisor = 1}, &(writer){0});
    cr_assert_eq(count_results(0), 0);

    hang_up(1);
    cr_assert_eq(count_results(0), 2);
    hang_up(0);
    shard_free(server);
}

Test(shard, a_newcomer_waits_for_the_last_round_of_ranks_that_have_all_closed)
{
    server = shard_new(&(shard_config){kernels_best(), &(logger){0}}, 0);
    apply(0, 0);
    cr_assert_neq(take_admission(0).run, 0);
    writer body = {0};
    put_entry(&body, &(entry){"job", now_us, 0, 1, {0, 1, 0, 1}, .on_loss = ON_LOSS_CONTINUE});
    say(0, (frame){FRAME_ENTER, .call = 2}, &body);
    uint64_t key = create_key("w");
    send_value(0, (frame){FRAME_PUSH, .flags = FLAG_FIRST | FLAG_CLIP, .key = key, .weight = 1});
    say(0, (frame){FRAME_LEAVE, .call = 3}, &(writer){0});
    apply(NEWCOMER, 0);
    cr_assert_eq(take_admission(NEWCOMER).run, 0);

    say(0, (frame){FRAME_CLIP, .key = key, .divisor = 1}, &(writer){0});
    cr_assert_eq(count_results(0), 1);
    admission place = take_admission(NEWCOMER);
    cr_assert(place.run != 0 && !place.regrouped);
    hang_up(0);
    hang_up(NEWCOMER);
    shard_free(server);
}

/* Checkpoints are named after it, so two runs with one id could mix their files. */
Test(shard, a_forgotten_run_id_does_not_come_again_while_the_calendar_is_behind)
{
    enum { LAST_ID = 1000000000 };
    uint64_t ids[2];
    for (int life = 0; life < 2; life++) {
        server = shard_new(&(shard_config){kernels_best(), &(logger){0}}, 0);
        apply(0, LAST_ID);
        ids[life] = take_admission(0).run;
        cr_assert_gt(ids[life], LAST_ID);
        hang_up(0);
        shard_free(server);
    }
    cr_assert_neq(ids[0], ids[1]);
}

static uint64_t pull_tag(int rank, uint64_t key)
{
    cr_assert_eq(count_results(rank), 1);
    writer body = {0};
    put_pull_request(&body, &(pull_request){.end = 1});
    say(rank, (frame){FRAME_PULL, .key = key}, &body);
    cr_assert_eq(count_results(rank), 1);
    return last_tag;
}

/* A reader would take parts from both rounds for one. */
Test(shard, two_rounds_have_two_tags_though_the_ranks_count_their_batches_apart)
{
    const uint64_t group = UINT64_C(7) << 32, last_stamp = BATCH_OF_SETS - 1;
    server = shard_new(&(shard_config){kernels_best(), &(logger){0}}, 0);
    enter(0);
    enter(1);
    frame push = {FRAME_PUSH, .flags = FLAG_FIRST, .key = create_key("w"), .weight = 1};
    push.batch = group; /* rank 0 is one ahead, and its stamps have wrapped around */
    send_value(0, push);
    push.batch = group | last_stamp;
    send_value(1, push);
    uint64_t first = pull_tag(1, push.key);

    hang_up(0);
    push.round = 1;
    push.batch = group;
    send_value(1, push);
    uint64_t second = pull_tag(1, push.key);
    cr_assert(first != second && batch_group(first) == 7 && batch_group(second) == 7);
    hang_up(1);
    shard_free(server);
}
