/* Checkpoint files, from their blocks to a job that is then trained on.
 *
 * No mutation would get past the checksums. So an input is a list of blocks, which are sealed here,
 * after a place and a byte for damage to the sealed file. */
#include "base/text.h"
#include "store/blocks.h"
#include "store/snapshot_file.h"
#include "tests/fuzz/rig/rig.h"

#include <stdlib.h>

static const generation first_checkpoint = {1, 1};

static const char *seal(reader input)
{
    uint16_t damaged_at = get_u16(&input);
    uint8_t damage = get_u8(&input);
    char *bytes;
    size_t len;
    block_file f = {.stream = open_memstream(&bytes, &len)};
    REQUIRE(f.stream && fwrite("gradkvck\1\0\0", 12, 1, f.stream) == 1);
    fault err;
    for (uint32_t type = 1; type != 0;) {
        type = get_u32(&input);
        size_t description_bytes = get_u16(&input), data_bytes = get_u16(&input);
        description_bytes = min_u64(description_bytes, input.len);
        const uint8_t *description = get_bytes(&input, description_bytes);
        data_bytes = min_u64(data_bytes, input.len);
        const uint8_t *data = get_bytes(&input, data_bytes);
        writer w = {0};
        put_bytes(&w, description, description ? description_bytes : 0);
        REQUIRE(block_write(&f, type, &w, data, data ? data_bytes : 0, &err) == GKV_OK);
    }
    block_file_close(&f);
    bytes[damaged_at % len] = (char)(bytes[damaged_at % len] ^ damage);
    const char *path = as_file(bytes, damage == UINT8_MAX ? damaged_at % len : len);
    free(bytes);
    return path;
}

static void play_one(rig *r, verb v, uint8_t what, uint8_t with, uint64_t value)
{
    rig_play(r, &(step){v, A, what, with, .value = value}, sizeof(step));
}

static void use_job(rig *r, const snapshot *c)
{
    play_one(r, DO_JOIN, 0, 0, 0);
    play_one(r, DO_CALL, CALL_LIST, 0, 0);
    for (sample_id i = 0; i < SAMPLE_COUNT; i++) {
        if (!map_get(&c->by_id, key_id(samples[i].name)))
            continue;
        play_one(r, DO_OP, i < TABLE ? GKV_PULL : GKV_PULL_ROWS, i, 7);
        play_one(r, DO_OP, i < TABLE ? GKV_PUSHPULL : GKV_PUSH_ROWS, i, 7);
        play_one(r, DO_CALL, i < TABLE ? CALL_SUMMARIZE : CALL_SCAN, i, 7);
    }
    play_one(r, DO_OP, GKV_ALLREDUCE, SPARSE, 0);
}

static void run(reader input)
{
    const char *path = seal(input);
    char name[GKV_MAX_JOB_BYTES + 1];
    fault err;
    REQUIRE(!accepted(snapshot_file_identify(path, name, &(seat){0}, &err), &err) ||
            text_is_utf8(name));
    disk_request e = {.job = JOB_NAME, .seat = {0, 1, 0, 1}, .generation = first_checkpoint};
    accepted(snapshot_file_read(path, &e, NULL, &err), &err);

    assembly a;
    REQUIRE(assembly_init(&a, ASSEMBLE_CONTENTS, &e.seat, NULL, &err) == GKV_OK);
    if (accepted(snapshot_file_read(path, &e, &a, &err), &err) &&
        accepted(assembly_finish(&a, &e.seat, &err), &err)) {
        rig *r = rig_new();
        play_one(r, DO_RESTART, ONE_SHARD, 0, 0);
        if (accepted(shard_revive(r->shards[0], JOB_NAME, a.result, &err), &err))
            use_job(r, a.result);
        rig_free(r);
    }
    assembly_fini(&a);
}

static void sow_blocks(sow_fn *sow, const char *path)
{
    writer w = {0};
    put_u16(&w, 0);
    put_u8(&w, 0);
    block_file f;
    fault err;
    REQUIRE(block_file_open(&f, path, &err) == GKV_OK);
    while (block_next(&f, &err) == GKV_OK && f.type != 0) {
        put_u32(&w, f.type);
        put_u16(&w, (uint16_t)f.description.len);
        put_u16(&w, (uint16_t)f.data_bytes);
        put_bytes(&w, f.description.data, f.description.len);
        const uint8_t *data;
        REQUIRE(block_data(&f, &data, &err) == GKV_OK);
        put_bytes(&w, data, f.data_bytes);
    }
    block_file_close(&f);
    sow_writer(sow, &w);
}

static gkv_status sow_snapshot(void *arg, disk_request *e)
{
    char directory[DIRECTORY_BYTES], path[DIRECTORY_BYTES + 8];
    directory_make(directory);
    snprintf(path, sizeof path, "%s/cut", directory);
    e->generation = first_checkpoint;
    REQUIRE(snapshot_file_write(path, e, &e->error) == GKV_OK);
    sow_blocks(*(sow_fn **)arg, path);
    directory_remove(directory);
    return GKV_OK;
}

static void seed(sow_fn *sow)
{
    for (sample_id i = 0; i < SAMPLE_COUNT; i++) {
        rig *r = rig_new();
        play_one(r, DO_RESTART, ONE_SHARD, 0, 0);
        play_one(r, DO_JOIN, 0, 0, 0);
        play_one(r, DO_OP, i < TABLE ? GKV_INIT : GKV_INIT_TABLE, i, 0);
        for (int round = 0; round < 2; round++)
            play_one(r, DO_OP, i < TABLE ? GKV_PUSHPULL : GKV_PUSH_ROWS, i, 5);
        fault err;
        REQUIRE_THAT(r->first_failure.status == GKV_OK, "%s", r->first_failure.message);
        REQUIRE(shard_save(r->shards[0], sow_snapshot, (void *)&sow, &err) == GKV_OK);
        rig_free(r);
    }
}

const fuzz_target fuzz_checkpoint = {"checkpoint", run, seed};
