/* Publications: the frames that two clients send a shard, and the manifest that a follower gets. */
#include "client/lib/publish/selection.h"
#include "shard/shard.h"
#include "tests/fuzz/target.h"
#include "wire/messages.h"

#include <stdlib.h>

#define PEERS 2
#define MOST_SELECTED_BYTES (4 * MIB)

enum { AS_FRAMES, AS_MANIFEST };

/* ---- Frames ---- */

static budget *open_budget(void *arg, const char *job)
{
    (void)job;
    return arg;
}

static void close_budget(void *arg, budget *b)
{
    (void)arg, (void)b;
}

static void wake_nobody(void *arg)
{
    (void)arg;
}

static void hang_up(endpoint *end)
{
    if (end->ops)
        end->ops->closed(end->self, &(fault){GKV_E_LOST, "it has gone"}, 1);
    end->ops = NULL;
}

static void deliver(endpoint *end, frame f, reader body)
{
    fault why;
    slice payload = {.data = (uint8_t *)body.data, .len = body.len};
    if (!end->ops || !accepted(end->ops->receive(end->self, &f, &payload, 1, &why), &why)) {
        hang_up(end);
        return;
    }
    while (f.type = 0, end->ops->next(end->self, &f, &payload, 1, &why) == GKV_OK && f.type) {
        REQUIRE(payload.len <= FRAME_MAX_PAYLOAD_BYTES);
        slice_drop(&payload);
    }
}

static void enter(shard *s, endpoint *end)
{
    hello greeting = {WIRE_VERSION, .timeout_us = 1000000};
    REQUIRE(shard_connect(s, &(visitor){&greeting, &GRANT_ALL, "", .wake = wake_nobody}, end));
    writer body = {0};
    put_entry(&body, &(entry){"fuzz", .seat = {0, 1, 0, 1}});
    deliver(end, (frame){FRAME_ENTER, .call = 1}, reader_of(body.data, body.len));
    writer_fini(&body);
}

static void play_frames(reader input)
{
    budget memory = {.limit_bytes = 64 * KIB, .label = "the limit"};
    shard *s = shard_new(
        &(shard_config){kernels_best(), &(logger){0}, open_budget, close_budget, &memory}, 0);
    endpoint ends[PEERS];
    for (size_t i = 0; i < PEERS; i++)
        enter(s, &ends[i]);
    while (input.len > 0 && !input.failed) {
        uint8_t who = get_u8(&input);
        frame f = {.flags = who & FLAG_WANT, .call = 1};
        f.type = FRAME_LOOK + get_u8(&input) % (FRAME_UNPUBLISH - FRAME_LOOK + 1);
        f.serial = get_u8(&input);
        f.key = get_u8(&input);
        deliver(&ends[who % PEERS], f, get_record(&input));
        shard_tick(s, 1);
    }
    for (size_t i = 0; i < PEERS; i++)
        hang_up(&ends[i]);
    shard_free(s);
    REQUIRE(memory.used_bytes == 0 && memory.borrowed_bytes == 0);
}

static size_t put_step(writer *w, uint8_t who, frame_type type, uint8_t serial)
{
    put_bytes(w, (uint8_t[]){who, (uint8_t)(type - FRAME_LOOK), serial, 1}, 4);
    return put_record(w);
}

static void put_look(writer *w, uint8_t who, uint8_t how)
{
    size_t start = put_step(w, who, FRAME_LOOK, 0);
    put_u8(w, how);
    put_text(w, "p");
    put_u64(w, 1);
    put_u64(w, 1);
    put_record_end(w, start);
}

static void put_version(writer *w, uint8_t serial, const page_record *page)
{
    size_t start = put_step(w, 0, FRAME_DRAFT, serial);
    put_edition_info(w, &(edition_info){serial});
    put_record_end(w, start);
    start = put_step(w, 0, FRAME_STAGE, serial);
    put_page_record(w, page);
    put_bytes(w, page->data, page->len_bytes);
    put_record_end(w, start);
    start = put_step(w, 0, FRAME_SEAL, serial);
    put_edition_info(w, &(edition_info){serial});
    put_record_end(w, start);
}

static void put_read(writer *w, uint8_t who, uint8_t serial, uint64_t held_digest)
{
    size_t start = put_step(w, who, FRAME_READ, serial);
    put_u64(w, 1);
    put_u64(w, held_digest);
    put_record_end(w, start);
}

static void sow_frames(sow_fn *sow)
{
    const uint8_t before[256] = {0}, after[256] = {[7] = 1};
    const page_shape s = {sizeof before, 2};
    const uint64_t first = page_digest(s, before), second = page_digest(s, after);
    delta_coder *coder = delta_coder_new(kernels_best());
    delta change = delta_encode(coder, s, before, after);
    writer w = {0};
    put_u8(&w, AS_FRAMES);
    put_look(&w, 0, 0);
    put_look(&w, 1, LOOK_FOLLOWS | LOOK_WAITS);
    put_version(&w, 1, &(page_record){1, first, 0, s, PAGE_WHOLE, s.bytes, before});
    put_look(&w, 1, LOOK_FOLLOWS | LOOK_PINS);
    put_version(&w, 2, &(page_record){1, second, first, s, PAGE_DELTA, change.len, change.data});
    put_read(&w, 1 | FLAG_WANT, 1, 0);
    put_version(&w, 3, &(page_record){1, first, 0, s, PAGE_WHOLE, s.bytes, before});
    put_version(&w, 4, &(page_record){1, first, 0, s, PAGE_SAME});
    put_look(&w, 1, LOOK_FOLLOWS | LOOK_PINS);
    put_read(&w, 1, 4, second);
    for (frame_type type = FRAME_PUBLICATIONS; type <= FRAME_UNPUBLISH; type++) {
        size_t start = put_step(&w, 0, type, 0);
        put_text(&w, "");
        put_record_end(&w, start);
    }
    sow_writer(sow, &w);
    delta_coder_free(coder);
}

/* ---- Manifests ---- */

static bool is_small(const manifest *m)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < m->box_count; i++)
        bytes += min_u64(m->boxes[i].run.bytes, MOST_SELECTED_BYTES);
    return bytes < MOST_SELECTED_BYTES;
}

/* Boxes that are accepted must fill every byte of what is selected, from pages that are wanted. */
static void copy_selection(const selection *s)
{
    download d = {.copy.era = 1};
    fault why;
    if (accepted(selection_want_pages(s, &d, &why), &why)) {
        MAP_EACH (held_page, page, &d.copy.pages)
            memset(page->values, 1, page->shape.bytes);
        for (size_t i = 0; i < s->count; i++) {
            uint8_t *out = calloc(1, max_u64(s->tensors[i]->bytes, 1));
            selection_copy(s, i, &d.copy, out);
            REQUIRE(!memchr(out, 0, s->tensors[i]->bytes));
            free(out);
        }
    }
    download_fini(&d);
}

static void read_manifest(reader input)
{
    gkv_slice wish = {"w", get_u8(&input) % 4 - 1};
    wish.start = get_u8(&input);
    wish.stop = wish.start + get_u8(&input);
    wishes w = {0};
    selection s = {0};
    fault why;
    put_bytes(&s.manifest.bytes, input.data, input.len / 8 * 8);
    REQUIRE(wishes_init(&w, &wish, 1, 0, &why) == GKV_OK);
    if (accepted(manifest_parse(&s.manifest, &why), &why) && is_small(&s.manifest) &&
        accepted(selection_make(&s, &w, &why), &why))
        copy_selection(&s);
    selection_fini(&s);
    wishes_fini(&w);
}

static void sow_manifest(sow_fn *sow)
{
    static const uint64_t whole[] = {6, 5}, starts[][2] = {{0, 0}, {0, 2}},
                          extents[][2] = {{6, 2}, {6, 3}};
    writer boxes = {0}, w = {0};
    for (size_t i = 0; i < 4; i++) {
        gkv_named_tensor t = {i < 2 ? "w" : "v", "BF16", 2, whole, starts[i % 2], extents[i % 2]};
        tensor_box box;
        REQUIRE(box_describe(&box, &t, &(fault){0}) == GKV_OK);
        put_box(&boxes, &box);
        put_u64(&boxes, i + 1);
    }
    put_manifest_end(&boxes, "note", 4);
    put_bytes(&w, (uint8_t[]){AS_MANIFEST, 2, 1, 3}, 4);
    put_bytes(&w, boxes.data, 512);
    writer_fini(&boxes);
    sow_writer(sow, &w);
}

static void run(reader input)
{
    if (get_u8(&input) % 2 == AS_FRAMES)
        play_frames(input);
    else
        read_manifest(input);
}

static void seed(sow_fn *sow)
{
    sow_frames(sow);
    sow_manifest(sow);
}

const fuzz_target fuzz_publication = {"publication", run, seed};
