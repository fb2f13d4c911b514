/* What a primary and its backup say to each other, against tests/data/replication-N.txt, where N is
 * REPLICATION_FORMAT. With RECORD_REPLICATION=1 the test writes that file.
 *
 * Clocks, disks and clients are the test's, so every run gives the same bytes. A new backup is
 * seeded three times, each time with as much under way as can be. */
#include "replica/state.h"

#include "tests/support/support.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

TestSuite(replication_format, .timeout = 60);

#define BIG (UINT64_C(1) << 62) /* for ids, and for patience */
#define DRAFT_CALL 3
#define LARGE_ELEMS 512 /* the fewest that make a blob, or a debt */

#define ORDERLY_RUN BIG
#define BUSY_RUN (BIG + 1)

enum { RANK_0, RANK_1, WRITER, READER, NEWCOMER, CLIENTS };

typedef struct copy {
    replica *replica;
    budget memory;
    endpoint link;
    list on_disk;
} copy;

static copy primary, backup;
static endpoint clients[CLIENTS];
static uint64_t heard[CLIENTS];
static uint64_t now_us = 1000000;
static writer transcript, body;
static edition_info drafted;
static fault why;

static void no_wake(void *arg)
{
    (void)arg;
}

/* ---- The copies ---- */

static void queue_on_disk(void *arg, disk_request *e)
{
    list_append(&((copy *)arg)->on_disk, &e->link);
}

static bool work(copy *c)
{
    disk_request *e = LIST_POP(&c->on_disk, disk_request, link);
    if (!e)
        return replica_work(c->replica, now_us);
    if (e->kind == DISK_LIST_FILES || e->kind == DISK_READ_FILE)
        put_bytes(&e->data, "file", sizeof "file");
    replica_disk_done(c->replica, e, now_us);
    return true;
}

static void begin(copy *c)
{
    static const logger silent;
    *c = (copy){.memory = {.limit_bytes = UINT64_MAX, .label = ""}};
    list_init(&c->on_disk);
    replica_config config = {{kernels_best(), .only_job = "job"},
                             &silent,
                             &c->memory,
                             {queue_on_disk, c},
                             no_wake,
                             .disk_patience_us = BIG};
    c->replica = replica_new(&config, c == &primary, 5);
}

static void end(copy *c)
{
    replica_stop(c->replica, &(fault){GKV_E_LOST}, false);
    replica_empty(c->replica, &(fault){GKV_E_LOST});
    while (work(c))
        continue;
    replica_free(c->replica);
    c->replica = NULL;
}

/* ---- Their link ---- */

static void put_digits(const uint8_t *data, size_t len, const char *ending)
{
    for (size_t i = 0; i < len; i++) {
        put_u8(&transcript, (uint8_t) "0123456789abcdef"[data[i] >> 4]);
        put_u8(&transcript, (uint8_t) "0123456789abcdef"[data[i] & 15]);
    }
    put_bytes(&transcript, ending, strlen(ending));
}

/* Large blobs have bytes that were never set. So they get two samples, which in a table's index are
 * its first bucket and its first entry. */
static void put_payload(const frame *f, slice payload)
{
    if (f->type == FRAME_BLOB && payload.len > LARGE_ELEMS * sizeof(float)) {
        put_digits(payload.data, 4, " ");
        put_digits(payload.data + payload.len / 3, 8, "\n");
    } else {
        put_digits(payload.data, payload.len, "\n");
    }
}

/* A line of the transcript has the direction, the header and the payload. */
static bool pass(const copy *from, const copy *to)
{
    frame f = {0};
    slice sent = {0}, arrived;
    CHECK_THAT(from->link.ops->next(from->link.self, &f, &sent, now_us, &why) == GKV_OK, "%s",
               why.message);
    if (!f.type)
        return false;
    uint8_t header[FRAME_HEADER_BYTES];
    frame_encode(&f, header);
    put_u8(&transcript, from == &primary ? '>' : '<');
    put_digits(header, sizeof header, sent.len ? " " : "");
    put_payload(&f, sent);
    CHECK(slice_copy(to->replica->pool, sent.data, sent.len, &arrived));
    CHECK_THAT(to->link.ops->receive(to->link.self, &f, &arrived, now_us, &why) == GKV_OK, "%s",
               why.message);
    slice_drop(&sent);
    slice_drop(&arrived);
    return true;
}

static bool hear(int client)
{
    frame f = {0};
    slice payload = {0};
    const endpoint *e = &clients[client];
    CHECK(!e->ops || e->ops->next(e->self, &f, &payload, now_us, &why) == GKV_OK);
    if (f.type == FRAME_REFUSAL || f.type == FRAME_FAIL) {
        get_fault(&(reader){payload.data, payload.len}, &why);
        FAIL("client %d is told: %s", client, why.message);
    }
    if (f.type == FRAME_REPLY && f.call == DRAFT_CALL)
        drafted = get_edition_info(&(reader){payload.data, payload.len});
    slice_drop(&payload);
    heard[client] += f.type && f.type < FRAME_ACK;
    return f.type;
}

static void settle(void)
{
    for (bool busy = true; busy;) {
        busy = work(&primary);
        busy |=
            backup.replica && (work(&backup) || pass(&primary, &backup) || pass(&backup, &primary));
        for (int i = 0; i < CLIENTS; i++)
            busy |= hear(i);
    }
}

static void seed(void)
{
    begin(&backup);
    backup.link = replica_follow(backup.replica, no_wake, NULL);
    primary.link = replica_recruit(primary.replica, no_wake, NULL);
    replica_work(primary.replica, now_us);
    settle();
    CHECK(replica_get_standing(primary.replica)->backing == BACKING_WHOLE);
}

static void lose_backup(void)
{
    primary.link.ops->closed(primary.link.self, &(fault){GKV_E_LOST}, now_us);
    replica_go_alone(primary.replica);
    end(&backup);
}

/* ---- Clients. A frame takes `body` as its payload. ---- */

static void deliver(int client, frame f)
{
    slice payload;
    CHECK(slice_copy(primary.replica->pool, body.data, body.len, &payload));
    f.len_bytes = (uint32_t)body.len;
    writer_fini(&body);
    body = (writer){0};
    const endpoint *e = &clients[client];
    CHECK_THAT(e->ops->receive(e->self, &f, &payload, now_us += 100, &why) == GKV_OK, "%s",
               why.message);
    slice_drop(&payload);
}

/* All but a client's last answers are acknowledged. */
static void say(int client, frame f)
{
    deliver(client, f);
    deliver(client, (frame){FRAME_ACK, .count = heard[client]});
    settle();
}

static void arrive(int client)
{
    hello greeting = {WIRE_VERSION,
                      .timeout_us = 60000000,
                      {"name", "host", 9},
                      .errand = {.id = 20 + (uint64_t)client, .is_new = true}};
    CHECK(replica_admit(primary.replica, &(visitor){&greeting, &GRANT_ALL, "address"}, now_us,
                        &why) == GKV_OK);
    heard[client] = 0;
    clients[client] = replica_connect(primary.replica, greeting.errand.id, no_wake, NULL);
    say(client, (frame){FRAME_ACK});
}

static entry place(int client, uint64_t run)
{
    return (entry){"job", run,          run ? (uint32_t)client : 0,
                   2,     {0, 1, 0, 1}, .deterministic = run == ORDERLY_RUN};
}

static void enter(int client, uint64_t run)
{
    arrive(client);
    entry e = place(client, run);
    put_entry(&body, &e);
    say(client, (frame){FRAME_ENTER, .call = 1});
}

static void hang_up(int client)
{
    clients[client].ops->closed(clients[client].self, &(fault){GKV_E_LOST, "gone"}, now_us);
    clients[client].ops = NULL;
    settle();
}

static key_spec spec_of(uint64_t len, const char *options)
{
    key_spec spec;
    spec_draft draft = {0};
    CHECK_THAT(spec_draft_parse(&draft, options, &why) == GKV_OK &&
                   spec_resolve(&spec, GKV_DTYPE_F32, len, &draft, NULL, &why) == GKV_OK,
               "%s", why.message);
    return spec;
}

static void say_values(int client, frame f, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        put_bytes(&body, &(float){(float)(client + 1) + (float)i}, sizeof(float));
    f.dtype = GKV_DTYPE_F32;
    f.len_elems = count;
    f.flags |= FLAG_FIRST;
    say(client, f);
}

static void declare(int client, const char *name, uint32_t len, const char *options)
{
    put_part_info(&body, &(part_info){name, .len = len, .spec = spec_of(len, options)});
    say(client, (frame){FRAME_DECLARE, .key = key_id(name)});
}

static void create(const char *name, uint32_t len, const char *options)
{
    declare(RANK_0, name, len, options);
    say_values(RANK_0, (frame){FRAME_SET, .key = key_id(name)}, len);
    say(RANK_0, (frame){FRAME_COMMIT, .key = key_id(name)});
}

static frame push_of(const char *name, uint32_t round)
{
    return (frame){FRAME_PUSH,  .flags = FLAG_WANT, .key = key_id(name),
                   .weight = 2, .round = round,     .priority = 3};
}

static void push_row(int rank, uint32_t round)
{
    frame f = push_of("table", round);
    f.type = FRAME_PUSH_ROWS;
    f.flags = FLAG_LAST;
    f.id_count = 1;
    put_u64(&body, 70 + (uint64_t)rank);
    say_values(rank, f, 2);
}

static void allreduce(int rank, const char *name, uint32_t len, frame push)
{
    key_spec spec = spec_of(len, "");
    put_collective(&body,
                   &(collective){name, 0, len, COLLECTIVE_ALLREDUCE, .pair = {RANK_ANY, RANK_ANY}},
                   &spec);
    push.key = collective_id(name);
    say(rank, (frame){FRAME_OPEN, .flags = FLAG_HOME, .key = push.key});
    say_values(rank, push, push.flags & FLAG_CARRIED ? 0 : len);
}

static void look(int client, uint8_t how)
{
    put_u8(&body, how);
    put_text(&body, "policy");
    put_bytes(&body, (uint64_t[]){0, 0}, 2 * sizeof(uint64_t));
    say(client, (frame){FRAME_LOOK, .call = 2});
}

static void stage(uint8_t version)
{
    uint8_t values[64] = {version}, before[sizeof values] = {version - 1};
    static const uint8_t first_byte_grows[] = {2, 0, 0, 0, 0, 2, 0, 0, 0, 2};
    page_shape size = {.bytes = sizeof values, .width = 1};
    page_record page = {5, page_digest(size, values), 0, size, PAGE_WHOLE, sizeof values, values};
    if (version > 1)
        page = (page_record){5,
                             page.digest,
                             page_digest(size, before),
                             size,
                             PAGE_DELTA,
                             sizeof first_byte_grows,
                             first_byte_grows};
    put_edition_info(&body, &(edition_info){1});
    say(WRITER, (frame){FRAME_DRAFT, .call = DRAFT_CALL});
    put_page_record(&body, &page);
    put_bytes(&body, page.data, page.len_bytes);
    say(WRITER, (frame){FRAME_STAGE, .serial = drafted.serial, .call = 4});
}

static void seal(void)
{
    put_edition_info(&body, &drafted);
    say(WRITER, (frame){FRAME_SEAL, .serial = drafted.serial, .call = 5});
}

/* ---- What happens ---- */

/* The seed has a write, a rank that waits for it, a pinned edition, the present one and a draft. */
static void before_a_run(void)
{
    enter(WRITER, 0);
    enter(READER, 0);
    look(WRITER, 0);
    stage(1);
    seal();
    look(READER, LOOK_FOLLOWS | LOOK_PINS);
    stage(2);
    seal();
    stage(3);
    say(WRITER, (frame){FRAME_BEGIN_WRITE, .call = 6});
    arrive(NEWCOMER);
    put_application(&body, &(application){place(NEWCOMER, 0), 1, BIG, BIG, "there"});
    say(NEWCOMER, (frame){FRAME_JOIN, .call = 7});

    seed();
    hang_up(NEWCOMER);
    seal();
    put_confirmation(&body, &(confirmation){.flags = CONFIRM_FINISHED | CONFIRM_END_WRITE});
    say(WRITER, (frame){FRAME_CONFIRM, .call = 8});
    hang_up(WRITER);
    lose_backup();
}

/* The seed has values that wait for a lower rank's. */
static void within_an_orderly_run(void)
{
    enter(RANK_0, ORDERLY_RUN);
    enter(RANK_1, ORDERLY_RUN);
    allreduce(RANK_1, "sum", 2, (frame){FRAME_PUSH, .weight = 1});

    seed();
    allreduce(RANK_0, "sum", 2, (frame){FRAME_PUSH, .weight = 1});
    for (int rank = RANK_0; rank <= RANK_1; rank++) {
        say(rank, (frame){FRAME_LEAVE, .call = 9});
        hang_up(rank);
    }
    lose_backup();
}

/* The seed has rounds of each kind, a pin, and a pull, a set and a declaration that wait. */
static void within_a_busy_run(void)
{
    enter(RANK_0, BUSY_RUN);
    enter(RANK_1, BUSY_RUN);
    create("dense", 2, "optimizer=sgd lr=0.5 momentum=0.25 pull_codec=2bit");
    create("clipped", 2, "optimizer=sgd lr=1");
    create("table", 0, "dim=2 init=zeros optimizer=add expire_after=9");
    for (int rank = RANK_0; rank <= RANK_1; rank++) {
        say_values(rank, push_of("dense", 0), 2);
        push_row(rank, 0);
        frame clipped = push_of("clipped", 0);
        clipped.flags |= FLAG_CLIP;
        say_values(rank, clipped, 2);
    }
    say_values(RANK_0, push_of("dense", 1), 2);
    push_row(RANK_0, 1);
    allreduce(RANK_0, "relayed", 2,
              (frame){FRAME_PUSH, .flags = FLAG_RELAYED | FLAG_CARRIED, .weight = 1, .bundles = 1});
    put_pull_request(&body, &(pull_request){2});
    say(READER, (frame){FRAME_PULL, .flags = FLAG_PIN, .key = key_id("dense")});
    put_pull_request(&body, &(pull_request){2, 1, 1, BIG});
    say(READER, (frame){FRAME_PULL, .key = key_id("clipped")});
    declare(RANK_1, "late", 1, "");
    declare(RANK_0, "long", CODEC_CHUNK_ELEMS + 1, "");
    say_values(RANK_0, (frame){FRAME_SET, .key = key_id("long")}, CODEC_CHUNK_ELEMS);

    seed();
    enter(WRITER, 0);
    say_values(RANK_1, push_of("dense", 1), 2);
    push_row(RANK_1, 1);
    for (int rank = RANK_0; rank <= RANK_1; rank++) {
        say(rank, (frame){FRAME_CLIP, .key = key_id("clipped"), .divisor = 2});
        allreduce(rank, "large", LARGE_ELEMS, (frame){FRAME_PUSH, .weight = 1});
    }
    replica_forgive(primary.replica, 50, now_us);
    replica_tick(primary.replica, now_us += 1000);
    settle();
    lose_backup();
}

Test(replication_format, is_as_recorded)
{
    begin(&primary);
    before_a_run();
    within_an_orderly_run();
    within_a_busy_run();
    end(&primary);

    char path[PATH_MAX];
    snprintf(path, sizeof path, SOURCE_DIR "/tests/data/replication-%d.txt", REPLICATION_FORMAT);
    FILE *file = fopen(path, getenv("RECORD_REPLICATION") ? "w+" : "r");
    CHECK_THAT(file, "cannot open %s: RECORD_REPLICATION=1 writes it", path);
    if (getenv("RECORD_REPLICATION"))
        CHECK(fwrite(transcript.data, transcript.len, 1, file) == 1 && !fseek(file, 0, SEEK_SET));
    size_t line = 1;
    for (size_t i = 0; i <= transcript.len; i++) {
        CHECK_THAT(fgetc(file) == (i < transcript.len ? transcript.data[i] : EOF),
                   "the copies no longer say what line %zu of %s has: if that is meant, raise "
                   "REPLICATION_FORMAT, and record it with RECORD_REPLICATION=1",
                   line, path);
        line += i < transcript.len && transcript.data[i] == '\n';
    }
    fclose(file);
    writer_fini(&transcript);
}

Test(replication_format, of_another_number_is_refused_with_both)
{
    begin(&backup);
    endpoint link = replica_follow(backup.replica, no_wake, NULL);
    frame first = {FRAME_SEED, .flags = FLAG_FIRST, .version = 1000};
    CHECK(link.ops->receive(link.self, &first, &(slice){0}, now_us, &why) == GKV_E_UNSUPPORTED);
    CHECK_CONTAINS(why.message, "replicates in format 1000, and the backup's in ");
    CHECK(replica_get_standing(backup.replica)->role == ROLE_BROKEN);
    end(&backup);
}
