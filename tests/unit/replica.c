/* A primary and its backup on machines that differ: in memory, in their clocks and in their disks.
 * The test carries their frames, and is their disks and their clients. */
#include "replica/state.h"

#include <criterion/criterion.h>

#define SECOND_US UINT64_C(1000000)
#define PATIENCE_US (5 * SECOND_US)
#define LIMIT_BYTES (64 * MIB)
#define EDITION_PAGES 16
#define EDITION_BYTES (EDITION_PAGES * FULL_PAGE_BYTES)

typedef struct machine {
    budget memory;
    uint64_t now_us;
    disk_request *on_disk;
    replica *copy;
    endpoint tether;
} machine;

typedef struct client {
    machine *at;
    uint64_t id, received;
    endpoint end;
} client;

static machine primary, backup;
static fault why;

static void ignore(void *arg)
{
    (void)arg;
}

static void give_to_disk(void *arg, disk_request *e)
{
    machine *m = arg;
    cr_assert_null(m->on_disk);
    m->on_disk = e;
    e->progress_us = m->now_us;
}

static void finish_on_disk(machine *m, gkv_status outcome)
{
    disk_request *e = m->on_disk;
    m->on_disk = NULL;
    if (outcome != GKV_OK)
        fault_format(&e->error, outcome, "the disk is bad");
    replica_disk_done(m->copy, e, m->now_us);
}

static void start(machine *m, uint64_t now_us, bool has_disk)
{
    static const logger silent;
    *m = (machine){{.limit_bytes = LIMIT_BYTES, .label = "the limit"}, now_us};
    replica_config config = {
        {kernels_best(), .only_job = "job"}, &silent, &m->memory,
        {has_disk ? give_to_disk : NULL, m}, ignore,  .disk_patience_us = PATIENCE_US};
    m->copy = replica_new(&config, m == &primary, 0);
}

static void stop(machine *m)
{
    fault reason = {GKV_E_LOST, "the test is over"};
    replica_stop(m->copy, &reason, false);
    replica_empty(m->copy, &reason);
    if (m->on_disk)
        finish_on_disk(m, GKV_OK);
    replica_free(m->copy);
}

static void stop_both(void)
{
    stop(&backup);
    stop(&primary);
}

/* ---- The link ---- */

static gkv_status send_to(endpoint end, const machine *m, frame f, const writer *body)
{
    slice payload;
    cr_assert(slice_copy(m->copy->pool, body->data, body->len, &payload));
    f.len_bytes = (uint32_t)body->len;
    gkv_status status = end.ops->receive(end.self, &f, &payload, m->now_us, &why);
    slice_drop(&payload);
    return status;
}

/* The frame's type is 0 if there was none. */
static gkv_status take_from(endpoint end, const machine *m, frame *f, writer *body)
{
    slice payload = {0};
    *f = (frame){0};
    TRY(end.ops->next(end.self, f, &payload, m->now_us, &why));
    put_bytes(body, payload.data, payload.len);
    slice_drop(&payload);
    return GKV_OK;
}

static gkv_status pass_frame(const machine *from, const machine *to, bool *passed)
{
    frame f;
    writer body = {0};
    gkv_status status = take_from(from->tether, from, &f, &body);
    if (status == GKV_OK && f.type)
        status = send_to(to->tether, to, f, &body);
    *passed |= f.type != 0;
    writer_fini(&body);
    return status;
}

/* Until both are silent, or one ends the link. */
static gkv_status converse(void)
{
    for (bool passed = backup.tether.ops != NULL; passed;) {
        passed = false;
        TRY(pass_frame(&primary, &backup, &passed));
        TRY(pass_frame(&backup, &primary, &passed));
    }
    return GKV_OK;
}

#define ASSERT_IN_STEP() cr_assert_eq(converse(), GKV_OK, "%s", why.message)

static void recruit(void)
{
    backup.tether = replica_follow(backup.copy, ignore, NULL);
    primary.tether = replica_recruit(primary.copy, ignore, NULL);
    replica_work(primary.copy, primary.now_us);
    if (primary.on_disk)
        finish_on_disk(&primary, GKV_OK); /* it has no files */
    ASSERT_IN_STEP();
    cr_assert_eq(replica_get_standing(primary.copy)->backing, BACKING_WHOLE);
}

static gkv_status pass_seconds(int count)
{
    while (count-- > 0) {
        replica_tick(backup.copy, backup.now_us += SECOND_US);
        TRY(converse());
        replica_tick(primary.copy, primary.now_us += SECOND_US);
        TRY(converse());
    }
    return GKV_OK;
}

/* ---- Clients ---- */

static void tell(const client *c, frame f, writer *body)
{
    cr_assert_eq(send_to(c->end, c->at, f, body), GKV_OK, "%s", why.message);
    writer_fini(body);
}

static uint8_t hear_into(client *c, writer *body)
{
    frame f = {FRAME_ACK};
    ASSERT_IN_STEP();
    while (f.type == FRAME_ACK)
        cr_assert_eq(take_from(c->end, c->at, &f, body), GKV_OK, "%s", why.message);
    c->received += f.type && f.type != FRAME_RESUME;
    return f.type;
}

/* Gives the type of the next answer, or 0. `number` gets the last 8 bytes of its payload. */
static uint8_t hear(client *c, uint64_t *number)
{
    writer body = {0};
    uint8_t type = hear_into(c, &body);
    if (number)
        memcpy(number, body.data + body.len - sizeof *number, sizeof *number);
    writer_fini(&body);
    return type;
}

static uint8_t call(client *c, frame f, writer *body)
{
    tell(c, f, body);
    return hear(c, NULL);
}

static void connect_to(client *c, machine *m)
{
    hello greeting = {WIRE_VERSION, .timeout_us = 100 * SECOND_US,
                      .errand = {.id = c->id, c->received, .is_new = !c->at}};
    cr_assert_eq(replica_admit(m->copy, &(visitor){&greeting, &GRANT_ALL, ""}, m->now_us, &why),
                 GKV_OK, "%s", why.message);
    c->at = m;
    c->end = replica_connect(m->copy, c->id, ignore, NULL);
    cr_assert_eq(call(c, (frame){FRAME_ACK, .count = c->received}, &(writer){0}), FRAME_RESUME);
}

static client observer(uint64_t id)
{
    client c = {.id = id};
    writer body = {0};
    connect_to(&c, &primary);
    put_entry(&body, &(entry){"job", .size = 1, .seat = {.servers = 1, .lanes = 1}});
    cr_assert_eq(call(&c, (frame){FRAME_ENTER}, &body), FRAME_REPLY);
    return c;
}

static void look(client *c, uint8_t how)
{
    writer body = {0};
    put_u8(&body, how);
    put_text(&body, "policy");
    put_u64(&body, 0);
    put_u64(&body, 0);
    cr_assert_eq(call(c, (frame){FRAME_LOOK}, &body), FRAME_REPLY);
}

static uint64_t serials[UINT8_MAX + 1]; /* by version */

static edition_info draft(client *c)
{
    writer body = {0};
    put_edition_info(&body, &(edition_info){1});
    tell(c, (frame){FRAME_DRAFT}, &body);
    cr_assert_eq(hear_into(c, &body), FRAME_REPLY);
    edition_info info = get_edition_info(&(reader){body.data, body.len});
    writer_fini(&body);
    return (edition_info){info.serial};
}

/* All of its pages are sent before the backup gets any. Gives the last answer. */
static uint8_t publish(client *c, uint8_t version)
{
    static uint8_t values[FULL_PAGE_BYTES];
    memset(values, version, sizeof values);
    look(c, 0);
    edition_info info = draft(c);
    serials[version] = info.serial;
    writer body = {0};
    for (uint64_t id = 0; id < EDITION_PAGES; id++) {
        page_shape whole = {.bytes = sizeof values, .width = 1};
        put_page_record(&body, &(page_record){id, page_digest(whole, values), .shape = whole,
                                              PAGE_WHOLE, sizeof values});
        put_bytes(&body, values, sizeof values);
        tell(c, (frame){FRAME_STAGE, .serial = info.serial}, &body);
    }
    if (converse() != GKV_OK)
        return FRAME_FAIL;
    bool is_staged = true;
    for (int i = 0; i < EDITION_PAGES; i++)
        is_staged &= hear(c, NULL) == FRAME_REPLY;
    if (!is_staged)
        return FRAME_REFUSAL;
    put_edition_info(&body, &info);
    return call(c, (frame){FRAME_SEAL, .serial = info.serial}, &body);
}

static bool can_read(client *c, uint8_t version)
{
    frame f = {FRAME_READ, .flags = FLAG_WANT, .serial = serials[version]};
    return call(c, f, &(writer){0}) == FRAME_REPLY;
}

/* ---- Memory ---- */

static void start_without_disks(void)
{
    start(&primary, SECOND_US, false);
    start(&backup, SECOND_US, false);
}

TestSuite(replica_memory, .init = start_without_disks, .fini = stop_both, .timeout = 60);

/* A neighbour does. */
static void fill(machine *m, uint64_t spare_bytes)
{
    budget_force(&m->memory, LIMIT_BYTES - m->memory.used_bytes - spare_bytes);
}

Test(replica_memory, what_the_primary_has_no_room_for_is_refused_in_both)
{
    client publisher = observer(1);
    recruit();
    fill(&primary, EDITION_BYTES / 2);
    cr_assert_eq(publish(&publisher, 1), FRAME_REFUSAL, "%s", why.message);
    cr_assert_leq(backup.memory.used_bytes, EDITION_BYTES / 2);
}

Test(replica_memory, a_backup_that_cannot_store_what_the_primary_does_says_so)
{
    client publisher = observer(1);
    recruit();
    fill(&backup, EDITION_BYTES / 2);
    cr_assert_eq(publish(&publisher, 1), FRAME_FAIL);
    cr_assert_not_null(strstr(why.message, "the backup: needs"), "%s", why.message);
    cr_assert_leq(backup.memory.used_bytes, LIMIT_BYTES);
}

static void assert_reader_gives_way_to(machine *crowded)
{
    client publisher = observer(1), follower = observer(2);
    recruit();
    cr_assert_eq(publish(&publisher, 1), FRAME_REPLY);
    look(&follower, LOOK_PINS);
    cr_assert_eq(publish(&publisher, 2), FRAME_REPLY);
    cr_assert(can_read(&follower, 1));

    fill(crowded, 0);
    cr_assert_eq(pass_seconds(1), GKV_OK, "%s", why.message);
    cr_assert_not(can_read(&follower, 1));
    cr_assert(primary.memory.borrowed_bytes == 0 && backup.memory.borrowed_bytes == 0);
}

Test(replica_memory, a_reader_gives_way_in_both_when_the_primary_is_full)
{
    assert_reader_gives_way_to(&primary);
}

Test(replica_memory, a_reader_gives_way_in_both_when_the_backup_is_full)
{
    assert_reader_gives_way_to(&backup);
}

Test(replica_memory, a_seed_has_each_retired_edition_once_and_the_oldest_gives_way_first)
{
    client publisher = observer(1), late = observer(2), early[] = {observer(3), observer(4)};
    look(&late, 0);
    cr_assert_eq(publish(&publisher, 1), FRAME_REPLY);
    look(&early[0], LOOK_PINS);
    look(&early[1], LOOK_PINS);
    cr_assert_eq(publish(&publisher, 2), FRAME_REPLY);
    look(&late, LOOK_PINS);
    cr_assert_eq(publish(&publisher, 3), FRAME_REPLY);
    recruit();
    cr_assert_eq(backup.memory.borrowed_bytes, primary.memory.borrowed_bytes);

    fill(&primary, EDITION_BYTES * 3 / 2);
    cr_assert_eq(pass_seconds(1), GKV_OK, "%s", why.message);
    cr_assert(!can_read(&early[0], 1) && !can_read(&early[1], 1) && can_read(&late, 2));
}

/* ---- What a primary may not send ---- */

/* Gives how many of the frames, of 1 MiB each, the backup takes. */
static uint64_t flood(uint8_t type)
{
    static uint8_t zeros[MIB];
    uint64_t count = 0;
    while (count < 100 && send_to(backup.tether, &backup, (frame){type},
                                  &(writer){.data = zeros, .len = sizeof zeros}) == GKV_OK)
        count++;
    return count;
}

static gkv_status announce_seed(uint64_t bytes)
{
    backup.tether = replica_follow(backup.copy, ignore, NULL);
    frame f = {FRAME_SEED, .flags = FLAG_FIRST, .version = REPLICATION_FORMAT, .batch = bytes};
    return send_to(backup.tether, &backup, f, &(writer){0});
}

Test(replica_memory, a_seed_counts_towards_the_limit)
{
    cr_assert_eq(announce_seed(2 * LIMIT_BYTES), GKV_E_MEMORY);
}

Test(replica_memory, a_seed_has_no_more_text_than_was_announced)
{
    cr_assert_eq(announce_seed(3 * MIB), GKV_OK);
    cr_assert_eq(flood(FRAME_SEED), 3);
}

Test(replica_memory, few_blobs_go_ahead_of_their_log)
{
    recruit();
    cr_assert_leq(flood(FRAME_BLOB), 5);
}

Test(replica_memory, a_logged_frame_is_checked_as_one_from_a_connection_is)
{
    client c = observer(1);
    recruit();
    cr_assert_eq(send_to(c.end, &primary, (frame){FRAME_WHY, .weight = -1}, &(writer){0}), GKV_OK);
    cr_assert_eq(converse(), GKV_E_DATA);
}

/* ---- Disks ---- */

static void start_with_disks(void)
{
    start(&primary, 1000 * SECOND_US, true);
    start(&backup, 90000 * SECOND_US, true);
}

TestSuite(replica_disks, .init = start_with_disks, .fini = stop_both, .timeout = 60);

static client asking_both_disks(void)
{
    client c = observer(1);
    recruit();
    cr_assert_eq(call(&c, (frame){FRAME_CATALOG}, &(writer){0}), 0);
    return c;
}

static uint64_t disk_idle_s(client *c)
{
    uint64_t idle_us;
    tell(c, (frame){FRAME_WHY}, &(writer){0});
    cr_assert_eq(hear(c, &idle_us), FRAME_REPLY);
    return idle_us / SECOND_US;
}

Test(replica_disks, a_wait_for_the_disk_is_measured_by_its_machines_clock)
{
    client c = asking_both_disks();
    backup.tether.ops->closed(backup.tether.self, &(fault){GKV_E_LOST}, backup.now_us);
    backup.tether.ops = NULL;
    replica_promote(backup.copy, backup.now_us);
    connect_to(&c, &backup);
    backup.now_us += 3 * SECOND_US;
    cr_assert_eq(disk_idle_s(&c), 3);
}

Test(replica_disks, a_backup_whose_disk_hangs_is_given_up)
{
    asking_both_disks();
    finish_on_disk(&primary, GKV_OK);
    cr_assert_eq(pass_seconds(9), GKV_OK);
    cr_assert_eq(pass_seconds(2), GKV_E_TIMEOUT);
}

Test(replica_disks, a_backup_is_kept_while_both_disks_hang)
{
    client c = asking_both_disks();
    cr_assert_eq(pass_seconds(30), GKV_OK);
    cr_assert_eq(disk_idle_s(&c), 30);
}

Test(replica_disks, a_slow_backup_is_waited_for_and_is_no_stall)
{
    client c = asking_both_disks();
    finish_on_disk(&primary, GKV_OK);
    for (int i = 0; i < 10; i++) {
        cr_assert_eq(pass_seconds(3), GKV_OK);
        backup.on_disk->progress_us = backup.now_us;
    }
    cr_assert_eq(disk_idle_s(&c), 0);
    finish_on_disk(&backup, GKV_OK);
    cr_assert_eq(hear(&c, NULL), FRAME_REPLY);
}

Test(replica_disks, a_backup_whose_disk_hangs_on_its_first_file_is_given_up)
{
    backup.tether = replica_follow(backup.copy, ignore, NULL);
    primary.tether = replica_recruit(primary.copy, ignore, NULL);
    replica_work(primary.copy, primary.now_us);
    put_bytes(&primary.on_disk->data, "job/file", sizeof "job/file");
    finish_on_disk(&primary, GKV_OK);
    finish_on_disk(&primary, GKV_OK);
    ASSERT_IN_STEP();
    cr_assert_eq(backup.on_disk->kind, DISK_WRITE_FILE);
    cr_assert_eq(pass_seconds(9), GKV_OK);
    cr_assert_eq(pass_seconds(2), GKV_E_TIMEOUT);
}

Test(replica_disks, a_failure_of_the_primarys_disk_costs_no_backup)
{
    client c = asking_both_disks();
    finish_on_disk(&primary, GKV_E_SYSTEM);
    finish_on_disk(&backup, GKV_OK);
    cr_assert_eq(hear(&c, NULL), FRAME_REFUSAL);
}

Test(replica_disks, a_backup_whose_disk_fails_says_so)
{
    asking_both_disks();
    finish_on_disk(&primary, GKV_OK);
    finish_on_disk(&backup, GKV_E_SYSTEM);
    cr_assert_eq(converse(), GKV_E_SYSTEM);
}
