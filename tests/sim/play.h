/* The kinds of seed, and what they have in common. */
#pragma once

#include "gradkv.h"
#include "tests/sim/os/network.h"

typedef enum play {
    PLAY_TRAINING,
    PLAY_RELAYS,   /* training that is sure to have the ranks and options for them */
    PLAY_REPLICAS, /* training of a job that has a map */
    PLAY_LIFE,
    PLAY_PUBLICATION,
} play;

/* Each runs one seed. If a promise is broken, it says which and ends the process. */
void simulate_training(uint64_t seed, play kind);
void simulate_life(uint64_t seed);
void simulate_publication(uint64_t seed);

/* Runs `body` on a new network and disk. It hangs if it is not done after `limit_s`. */
void play_run(uint64_t seed, weather typical, uint32_t disk_latency_us, uint32_t limit_s,
              void *(*body)(void *), void *arg);

/* Opens the job under the process's name, on the first so many servers. */
gkv_status play_open(gkv **kv, const process *who, uint32_t servers, int connect_timeout_s,
                     const char *options, gkv_hooks hooks);

/* A log hook, which writes to the trace. */
void play_log(void *arg, gkv_log_level level, const char *line);

/* Puts a mishap in the trace and the census. `victim` may be NULL. */
void play_note_mishap(const char *topic, const process *victim, const char *what);

/* Returns when it has thawed, after a moment or up to twice the timeout. */
void play_freeze(process *p, dice *d);
