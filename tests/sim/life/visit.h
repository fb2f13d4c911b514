/* A process that opens the job, and what all such processes do with it. */
#pragma once

#include "tests/sim/census.h"
#include "tests/sim/life/ledger.h"
#include "tests/sim/play.h"
#include "tests/sim/server.h"

#define GROUP_KEYS 3
#define KEY_COUNT (GROUP_KEYS + 1) /* the last is the spare */
#define MAX_VISITS 128

typedef struct life life;

typedef struct visit {
    process process;
    life *life;
    fiber *fiber;
    gkv *kv;
    warnings told;

    uint32_t calls_to_live; /* it or a server dies during that call, unless this is 0 */
    bool dies_in_set;       /* as soon as a part of one has been stored */
    fiber *doom;
    bool struck; /* from then on, nothing that it is told counts */
} visit;

struct life {
    dice dice;
    cluster cluster;
    ledger ledger;
    uint64_t lens[KEY_COUNT];
    uint32_t latency_us, disk_latency_us, keep_checkpoints;

    bool memory_is_full;
    uint32_t blank; /* a bit for each server that has lost its directory since the job was sound */
    bool has_backup;
    uint32_t backed_up; /* the server whose directory may be copied, and put back */

    visit *watcher;
    uint32_t visit_count;
    visit visits[MAX_VISITS];
};

/* `body` takes the visit. */
visit *visit_start(life *l, const char *role, void *(*body)(void *));

gkv_status visit_open(visit *v, const char *options);
gkv_status visit_close(visit *v);

/* Goes ahead of each call that a mishap may fall into. */
void visit_announce(visit *v, const char *topic, const char *call);

/* Whether the call went well, and that counts. A failure needs a cause: a mishap, a lack of memory,
 * or being `excused`. */
bool visit_succeeds(visit *v, gkv_status status, gkv_status excused);

/* As that, but no lack of memory is an excuse. */
bool visit_must_succeed(visit *v, gkv_status status);

/* Gives every key of the item the stamp, in one batch of `kind`. */
gkv_status visit_write(visit *v, gkv_op_kind kind, item what, stamps stamp);

/* Pulls the item in one batch that is like `how`, and adds what it holds to `*seen`. */
gkv_status visit_read(visit *v, item what, gkv_op how, contents *seen);

/* Finds what the job holds, whether or not it is whole. */
gkv_status visit_survey(visit *v, contents *seen);

/* Judges a read, of which a reader was not told that it may be torn. */
void visit_judge_read(const visit *v, contents seen, contents allowed);

void life_crash(life *l, uint32_t server);
void life_fill_memory(life *l); /* until the present run or tool has ended */

/* The bodies of visits. */
void *run_main(void *arg);
void *publisher_main(void *arg); /* a run that only sets the group */
void *tool_main(void *arg);
void *watcher_main(void *arg);
void *subscriber_main(void *arg); /* a watcher that only waits for the group's next values */

/* While `holder` has the job, a tool tries to change it and must be turned away. */
void intrude_on(visit *holder);
