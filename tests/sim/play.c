#include "tests/sim/play.h"

#include "base/hash.h"
#include "base/text.h"
#include "tests/sim/census.h"
#include "tests/sim/os/disk.h"
#include "tests/sim/server.h"
#include "worker/worker.h"

void play_run(uint64_t seed, weather typical, uint32_t disk_latency_us, uint32_t limit_s,
              void *(*body)(void *), void *arg)
{
    network_start(typical);
    disk_start(disk_latency_us);
    kernel_run(seed, (uint64_t)limit_s * SECOND_US, body, arg);
    disk_finish();
}

gkv_status play_open(gkv **kv, const process *who, uint32_t servers, int connect_timeout_s,
                     const char *options, gkv_hooks hooks)
{
    char all[512] = "";
    text_append(all, sizeof all, "job=j name=%s timeout=%dms connect_timeout=%ds %s", who->name,
                TIMEOUT_US / 1000, connect_timeout_s, options);
    for (uint32_t i = 0; i < servers; i++)
        text_append(all, sizeof all, "%ssrv%u:1", i ? "," : " servers=", i);
    sim_say("opens %s", all);
    hooks.size = sizeof hooks;
    return gkv_open_with(kv, all, &hooks);
}

void play_log(void *arg, gkv_log_level level, const char *line)
{
    (void)arg, (void)level;
    sim_say("log: %s", line);
}

void play_note_mishap(const char *topic, const process *victim, const char *what)
{
    sim_say("MISHAP: %s%s%s", victim ? victim->name : "", victim ? ": " : "", what);
    census_note(topic, what);
}

void play_freeze(process *p, dice *d)
{
    p->frozen = true;
    fiber_sleep(any_scale(d, 1000, 2 * TIMEOUT_US));
    p->frozen = false;
}

REAL(worker *, worker_new, const worker_config *config);

/* The library mixes an address into the seed of its tags, with which a seed would not repeat. */
STAND_IN(worker *, worker_new, const worker_config *config)
{
    worker_config own = *config;
    own.seed = hash_text(process_self()->name, sim_now_us ^ sim_dice.state) | 1;
    return real_worker_new(&own);
}
