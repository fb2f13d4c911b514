/* The life of one job: runs and tools come one after another, and some of them die. In between,
 * servers crash and lose their directories. All the while, watchers read. */
#include "codec/codec.h"
#include "tests/sim/life/visit.h"
#include "tests/sim/os/disk.h"

#include <string.h>

#define LIMIT_S 300
#define MOST_EPISODES 8
#define BACKUP "/backup"
#define YEAR_S (365 * 24 * 3600)

/* ---- What happens to servers ---- */

static void note(const life *l, const char *what, uint32_t server)
{
    play_note_mishap("life", server_process(&l->cluster, server), what);
}

void life_crash(life *l, uint32_t server)
{
    note(l, "a server crashes", server);
    server_kill(&l->cluster, server);
    ledger_note_crash(&l->ledger);
}

void life_fill_memory(life *l)
{
    uint32_t which = between(&l->dice, 1, (1U << l->cluster.size) - 1);
    l->memory_is_full = true;
    for (uint32_t i = 0; i < l->cluster.size; i++) {
        if (!(which >> i & 1))
            continue;
        note(l, "a neighbour fills a server's memory", i);
        server_fill_memory(&l->cluster, i, any_scale(&l->dice, 1, 64 * KIB) - 1);
    }
}

static void restart(life *l, uint32_t server)
{
    note(l, "a server saves its jobs and stops", server);
    server_stop(&l->cluster, server);
    server_await_end(&l->cluster, server);
}

static void crash_all(life *l, uint32_t first)
{
    for (uint32_t i = 0; i < l->cluster.size; i++)
        life_crash(l, (first + i) % l->cluster.size);
}

static void harm_directory(life *l, uint32_t server)
{
    server_kill(&l->cluster, server);
    server_await_end(&l->cluster, server);
    disk_remove(server_directory(&l->cluster, server));
    ledger_note_harmed_files(&l->ledger);
    l->blank |= 1U << server;
    if (l->blank + 1 == 1U << l->cluster.size)
        ledger_note_amnesia(&l->ledger);
}

static void lose_directory(life *l, uint32_t server)
{
    note(l, "a directory is lost", server);
    harm_directory(l, server);
}

/* Only another server can tell that a copy is old. */
static void use_backup(life *l, uint32_t server)
{
    if (l->cluster.size == 1)
        return;
    if (l->has_backup) {
        note(l, "a directory is put back from a copy", l->backed_up);
        harm_directory(l, l->backed_up);
        disk_copy(BACKUP, server_directory(&l->cluster, l->backed_up));
    } else {
        restart(l, server);
        disk_copy(server_directory(&l->cluster, server), BACKUP);
        l->backed_up = server;
    }
    l->has_backup = !l->has_backup;
}

/* A server reads the calendar when it starts, and when it writes a checkpoint. */
static void set_clock(life *l, uint32_t server)
{
    note(l, "a calendar jumps", server);
    int64_t skew_s = any_scale(&l->dice, 1, YEAR_S);
    server_process(&l->cluster, server)->calendar_skew_s = one_in(&l->dice, 3) ? skew_s : -skew_s;
    if (!one_in(&l->dice, 3))
        (one_in(&l->dice, 2) ? restart : life_crash)(l, server);
}

/* ---- Episodes ---- */

static void upset_servers(life *l)
{
    static void (*const upsets[])(life * l, uint32_t server) = {
        restart, life_crash, crash_all, crash_all, lose_directory, set_clock};
    dice *d = &l->dice;
    if (one_in(d, l->has_backup ? 2 : 4))
        use_backup(l, below(d, l->cluster.size));
    for (servers_start(&l->cluster); one_in(d, 4); servers_start(&l->cluster))
        PICK(d, upsets)(l, below(d, l->cluster.size));
}

static void see_out(life *l, visit *v)
{
    fiber_join(v->fiber);
    if (v->doom)
        fiber_join(v->doom);
    /* What it has set going in the servers comes to its end. */
    fiber_sleep(64 * (uint64_t)l->latency_us + (v->struck ? TIMEOUT_US / 4 : 0));
    servers_free_memory(&l->cluster);
    l->memory_is_full = false;
    servers_start(&l->cluster);
}

static void receive_visit(life *l)
{
    dice *d = &l->dice;
    if ((!l->watcher || fiber_ended(l->watcher->fiber)) && !one_in(d, 3))
        l->watcher = visit_start(l, "eye", watcher_main);
    if (one_in(d, 8))
        life_fill_memory(l);
    bool is_run = one_in(d, 2);
    visit *v = visit_start(l, is_run ? "run" : "tool", is_run ? run_main : tool_main);
    v->calls_to_live = one_in(d, 2) ? between(d, 1, is_run ? 6 : 3) : 0;
    see_out(l, v);
}

static void dismiss_watcher(life *l)
{
    if (!l->watcher)
        return;
    process_kill(&l->watcher->process);
    fiber_join(l->watcher->fiber);
}

/* A reader waits while one writer dies in the middle of a batch, and the next one writes. */
static void replace_publisher(life *l)
{
    dismiss_watcher(l);
    l->watcher = visit_start(l, "eye", subscriber_main);
    visit *first = visit_start(l, "run", publisher_main);
    first->dies_in_set = true;
    see_out(l, first);
    see_out(l, visit_start(l, "run", publisher_main));
}

static void *life_main(void *arg)
{
    life *l = arg;
    servers_start(&l->cluster);
    for (uint32_t left = between(&l->dice, 3, MOST_EPISODES); left > 0; left--) {
        if (l->ledger.live.of[ITEM_GROUP] != ABSENT && one_in(&l->dice, 6))
            replace_publisher(l);
        else
            receive_visit(l);
        upset_servers(l);
    }
    /* Whatever was acknowledged last is looked for too. */
    fiber_join(visit_start(l, "run", run_main)->fiber);
    dismiss_watcher(l);
    cluster_finish(&l->cluster);
    return NULL;
}

/* Keys span servers from 4 chunks on, and a read of over 4 chunks pins what it reads. */
static uint64_t choose_len(dice *d)
{
    return one_in(d, 2) ? any_scale(d, 1, CODEC_CHUNK_ELEMS)
                        : between(d, 2 * CODEC_CHUNK_ELEMS, 6 * CODEC_CHUNK_ELEMS);
}

void simulate_life(uint64_t seed)
{
    static life l;
    memset(&l, 0, sizeof l);
    dice *d = &l.dice;
    *d = dice_for(seed, 3);
    ledger_init(&l.ledger);
    l.cluster = (cluster){between(d, 1, MAX_SIM_SERVERS), true, d};
    for (uint32_t i = 0; i < l.cluster.size; i++)
        l.cluster.lanes[i] = one_in(d, 2) ? 1 : between(d, 1, MAX_SIM_LANES);
    for (size_t k = 0; k < KEY_COUNT; k++)
        l.lens[k] = choose_len(d);
    l.keep_checkpoints = between(d, 1, 2);
    l.disk_latency_us = any_scale(d, 4, 1000);
    l.latency_us = any_scale(d, 16, 2000);
    weather typical = {l.latency_us, any_scale(d, 64, 10000)};
    typical.small_frames = one_in(d, 4);
    census_note("mode", "the life of a job");
    play_run(seed, typical, l.disk_latency_us, LIMIT_S, life_main, &l);
}
