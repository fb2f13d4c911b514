/* Version 1 of the protocol, as bytes that this code did not make. Clients that speak it must
 * go on working, and find their keys where they left them. */
#include "tests/system/raw_client.h"
#include "tests/system/workers.h"
#include "wire/hello.h"
#include "wire/messages.h"
#include "wire/rows.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_BYTES 1024
#define ANY_BYTE (-1)

TestSuite(compatibility, .timeout = 60);

/* ---- Frames ---- */

/* A greeting or frame of the conversation. */
typedef struct utterance {
    int line;
    bool greeting, open_ended;
    size_t len;
    int bytes[MAX_BYTES];
} utterance;

static void parse(char *text, utterance *u)
{
    const char *name = strtok(text, " ");
    u->greeting = strcmp(name, "hello") == 0 || strcmp(name, "welcome") == 0;
    for (const char *at; (at = strtok(NULL, " \n")) && !(u->open_ended = *at == '*');) {
        for (; *at; at += 2) {
            CHECK(u->len < MAX_BYTES && at[1]);
            char digits[] = {at[0], at[1], 0};
            u->bytes[u->len++] = *at == '?' ? ANY_BYTE : (int)strtol(digits, NULL, 16);
        }
    }
}

static const char *hex(const uint8_t *bytes, size_t len)
{
    char *text = scratch_alloc(2 * len + 1);
    for (size_t i = 0; i < len; i++)
        snprintf(text + 2 * i, 3, "%02x", bytes[i]);
    return text;
}

/* Decodes a payload and encodes it again. Those that have no structure of their own are copied. */
static void recode_payload(const frame *f, reader *r, writer *w)
{
    union {
        application application;
        entry entry;
        part_info part;
        pull_request pull;
        collective collective;
        hyper_change change;
    } m;
    key_spec spec;
    fault err;
    if (f->type == FRAME_JOIN && get_application(r, &m.application, &err) == GKV_OK)
        put_application(w, &m.application);
    else if (f->type == FRAME_ENTER && get_entry(r, &m.entry, &err) == GKV_OK)
        put_entry(w, &m.entry);
    else if ((f->type == FRAME_CREATE || (f->type == FRAME_DECLARE && !f->flags)) &&
             get_part_info(r, &m.part, &err) == GKV_OK)
        put_part_info(w, &m.part);
    else if (f->type == FRAME_PULL && get_pull_request(r, &m.pull, &err) == GKV_OK)
        put_pull_request(w, &m.pull);
    else if (f->type == FRAME_OPEN && get_collective(r, &m.collective, &spec, &err) == GKV_OK)
        put_collective(w, &m.collective, &spec);
    else if (f->type == FRAME_CONFIGURE && get_hyper_change(r, &m.change, &err) == GKV_OK)
        put_hyper_change(w, &m.change);
    else
        put_bytes(w, r->data, r->len);
}

static void check_recodes(const utterance *u, const uint8_t *bytes, size_t len)
{
    uint8_t again[MAX_BYTES];
    writer w = WRITER_ON(again);
    fault err;
    if (u->greeting) {
        hello greeting;
        CHECK(hello_decode(&greeting, bytes, len, &err) == GKV_OK);
        hello_encode(&w, &greeting);
    } else {
        frame f;
        CHECK_THAT(frame_decode(bytes, &f, &err) == GKV_OK, "line %d: %s", u->line, err.message);
        frame_encode(&f, again);
        w.len = FRAME_HEADER_BYTES;
        reader r = reader_of(bytes + w.len, f.len_bytes);
        recode_payload(&f, &r, &w);
    }
    CHECK_THAT(w.len == len && memcmp(w.data, bytes, len) == 0, "line %d is encoded as %s", u->line,
               hex(w.data, w.len));
}

static void say(int fd, const utterance *u)
{
    uint8_t bytes[MAX_BYTES];
    for (size_t i = 0; i < u->len; i++)
        bytes[i] = (uint8_t)u->bytes[i];
    check_recodes(u, bytes, u->len);
    CHECK(socket_send(fd, bytes, u->len));
}

static void expect(int fd, const utterance *u)
{
    uint8_t bytes[MAX_BYTES];
    size_t len = u->greeting ? u->len : raw_receive_frame(fd, bytes, sizeof bytes);
    CHECK(!u->greeting || socket_receive(fd, bytes, len));
    bool same = u->open_ended ? len >= u->len : len == u->len;
    for (size_t i = 0; same && i < u->len; i++)
        same = u->bytes[i] == ANY_BYTE || u->bytes[i] == bytes[i];
    CHECK_THAT(same, "line %d: the daemon says %s", u->line, hex(bytes, len));
}

Test(compatibility, the_daemon_still_holds_the_recorded_conversation)
{
    test_daemon server = daemon_start(ARGV("--threads", "1", "--data-dir", scratch_path("data")));
    FILE *script = fopen(SOURCE_DIR "/tests/data/wire-1.txt", "r");
    CHECK(script);
    bool seen[UINT8_MAX + 1] = {0};
    int fd = -1, types = 0;
    char text[4 * MAX_BYTES];
    for (int line = 1; fgets(text, sizeof text, script); line++) {
        if (strcmp(text, "connect\n") == 0) {
            close(fd);
            fd = socket_connect(server.port);
        } else if (*text == '>' || *text == '<') {
            utterance u = {line};
            parse(text + 1, &u);
            (*text == '>' ? say : expect)(fd, &u);
            types += !u.greeting && !seen[u.bytes[0]];
            seen[u.bytes[0]] |= !u.greeting;
        }
    }
    fclose(script);
    close(fd);
    CHECK_THAT(types == 41, "it has %d types of frame", types);
}

/* ---- Placement ---- */

static uint32_t first_shard[] = {0, 2, 3, 6}; /* servers of 2, 1 and 3 lanes */
static const layout servers = {3, first_shard};

Test(compatibility, dense_keys_stay_where_they_were)
{
    static const struct {
        const char *name;
        uint64_t id, len;
        size_t count;
        span parts[6];
    } keys[] = {
        {"bias", 0xb4be24692766627d, 0, 1, {{2, 0, 0}}},
        {"7", 0x06eed105b82285fa, 1, 1, {{2, 0, 1}}},
        {"bias", 0xb4be24692766627d, 12288, 1, {{2, 0, 12288}}},
        {"bias", 0xb4be24692766627d, 12289, 2, {{2, 0, 8192}, {4, 8192, 4097}}},
        {"fc1.weight",
         0x2b15d7ef940eee56,
         200704,
         3,
         {{1, 0, 65536}, {2, 65536, 65536}, {5, 131072, 69632}}},
        {"Größe",
         0x3cf001956b9eb8f1,
         1000003,
         6,
         {{1, 0, 163840},
          {0, 163840, 167936},
          {2, 331776, 335872},
          {3, 667648, 110592},
          {4, 778240, 110592},
          {5, 888832, 111171}}},
        {"huge",
         0x223f66160f1a93f3,
         1099511627781,
         6,
         {{5, 0, 122167955456},
          {3, 122167955456, 122167959552},
          {4, 244335915008, 122167959552},
          {0, 366503874560, 183251939328},
          {1, 549755813888, 183251939328},
          {2, 733007753216, 366503874565}}},
    };
    for (size_t k = 0; k < COUNT_OF(keys); k++) {
        span parts[6];
        CHECK_THAT(key_id(keys[k].name) == keys[k].id, "'%s' has another id", keys[k].name);
        CHECK(place_key(&servers, keys[k].id, keys[k].len, parts) == keys[k].count);
        for (size_t i = 0; i < keys[k].count; i++) {
            const span *was = &keys[k].parts[i];
            CHECK_THAT(parts[i].shard == was->shard && parts[i].first == was->first &&
                           parts[i].len == was->len,
                       "part %zu of key %zu has moved", i, k);
        }
    }
    CHECK(collective_id("bias") == 0xd53060b3219da0cd);
}

Test(compatibility, rows_stay_where_they_were)
{
    static const uint32_t shards[] = {0, 2, 3, 1, 4, 5, 4, 0, 4, 2, 1, 1,
                                      1, 5, 1, 0, 5, 0, 5, 4, 0, 4, 5, 1};
    for (size_t id = 0; id < COUNT_OF(shards); id++)
        CHECK_THAT(place_row(&servers, id) == shards[id], "row %zu has moved", id);
    CHECK(place_row(&servers, UINT64_C(1) << 32) == 3);
    CHECK(place_row(&servers, UINT64_C(1) << 63) == 0);
    CHECK(place_row(&servers, UINT64_MAX) == 5);
}
