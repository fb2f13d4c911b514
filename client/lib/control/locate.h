/* Asking the daemons of a cluster about a job's map, which they do in their answer to a hello. */
#pragma once

#include "client/lib/client.h"
#include "net/dial.h"

errand errand_about(const gkv *kv, errand_kind kind); /* its job */

/* Dials with that errand, and hangs up. `how` needs only its deadline and `once`. */
gkv_status run_errand(gkv *kv, const address *to, const errand *e, dial_config how, welcome *answer,
                      fault *err);

gkv_status read_map(const welcome *answer, slot_map *out, fault *err);

/* A job with a map needs only one of the servers in the list, so while the first is silent the
 * others are asked. */
typedef struct scouting {
    gkv *kv;
    welcome *answer; /* gets the one with the map */
    bool has_found, is_over;
    uint64_t next_us;
} scouting;

/* Asks them, unless the wait that began at `began_us` is still short. Returns `has_found`. */
bool scout(scouting *s, uint64_t began_us);

/* On all the servers in its list, unless another client has just done so. `answer` has that of the
 * first. */
gkv_status make_map(gkv *kv, uint64_t deadline_us, welcome *answer, fault *err);

/* For a job that has been dropped. The connection's links end with it. */
gkv_status forget_map(gkv *kv, fault *err);
