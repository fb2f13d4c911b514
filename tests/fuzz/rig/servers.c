/* A rig's shards, with their memory limit and their data directories. */
#include "tests/fuzz/rig/rig.h"

#include <stdio.h>

static void check_line(void *arg, gkv_log_level level, const char *line)
{
    (void)arg, (void)level;
    require_printable(line);
}

const logger checking_log = {GKV_LOG_DEBUG, check_line};

static budget *open_budget(void *arg, const char *job)
{
    rig *r = arg;
    return &r->memory[strncmp(job, JOB_NAME, strlen(JOB_NAME)) != 0];
}

static void close_budget(void *arg, budget *b)
{
    (void)arg, (void)b;
}

/* Most scripts never need the disk, so a directory is made when one first does. */
static gkv_status run_on_disk(rig *r, uint32_t index, disk_request *e)
{
    uint32_t server = index / r->lanes;
    if (!*r->directory)
        directory_make(r->directory);
    char path[sizeof r->directory + 16];
    snprintf(path, sizeof path, "%s/%u", r->directory, server);
    if (!r->stores[server])
        TRY(store_open(&r->stores[server], path, &e->error));
    return store_run(r->stores[server], e);
}

static void send_request(void *queue, disk_request *e)
{
    list_append(queue, &e->link);
}

bool servers_use_disk(rig *r)
{
    for (uint32_t i = 0; i < SHARDS; i++) {
        disk_request *e = LIST_POP(&r->disk_requests[i], disk_request, link);
        if (e) {
            run_on_disk(r, i, e);
            shard_disk_done(e, r->now_us);
            return true;
        }
    }
    return false;
}

static void load_save(rig *r, uint32_t index)
{
    disk_request e = {.kind = DISK_READ, .job = JOB_NAME, .seat = rig_seat(r, index)};
    if (accepted(run_on_disk(r, index, &e), &e.error))
        accepted(shard_revive(r->shards[index], JOB_NAME, e.snapshot, &e.error), &e.error);
    snapshot_free(e.snapshot);
}

void servers_start(rig *r, arrangement as)
{
    r->servers = as == TWO_SERVERS ? 2 : 1;
    r->lanes = as == TWO_LANES ? 2 : 1;
    for (size_t i = 0; i < COUNT_OF(r->memory); i++)
        r->memory[i] = (budget){.limit_bytes = 8 * MIB, .label = "the limit"};
    shard_config config = {kernels_best(), &checking_log, open_budget, close_budget, r};
    for (uint32_t i = 0; i < rig_shards(r); i++) {
        r->shards[i] = shard_new(&config, 0);
        if (!r->shards[i]) {
            rig_note_failure(r, &(fault){GKV_E_MEMORY, "no memory for a shard"});
            return;
        }
        shard_use_disk(r->shards[i], (disk){send_request, &r->disk_requests[i]});
        if (*r->directory)
            load_save(r, i);
    }
}

typedef struct saver {
    rig *rig;
    uint32_t index;
} saver;

static gkv_status write_save(void *arg, disk_request *e)
{
    const saver *s = arg;
    return run_on_disk(s->rig, s->index, e);
}

void servers_stop(rig *r, bool save)
{
    for (uint32_t i = 0; i < SHARDS && r->shards[i]; i++)
        while (shard_work(r->shards[i], r->now_us))
            continue;
    while (servers_use_disk(r))
        continue;
    for (uint32_t i = 0; i < SHARDS && r->shards[i]; i++) {
        REQUIRE(shard_peer_count(r->shards[i]) == 0);
        shard_fail(r->shards[i], &(fault){GKV_E_LOST, "the server stops"});
        fault err;
        if (save)
            accepted(shard_save(r->shards[i], write_save, &(saver){r, i}, &err), &err);
        shard_free(r->shards[i]);
        r->shards[i] = NULL;
    }
    REQUIRE(r->memory[0].used_bytes == 0 && r->memory[1].used_bytes == 0);
    REQUIRE(r->memory[0].borrowed_bytes == 0 && r->memory[1].borrowed_bytes == 0);
}

void servers_remove_files(rig *r)
{
    for (uint32_t i = 0; i < SHARDS; i++)
        store_close(r->stores[i]);
    if (*r->directory)
        directory_remove(r->directory);
}
