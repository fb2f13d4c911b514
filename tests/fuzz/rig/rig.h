/* Real workers and shards in one thread, with the frames between them passing through our hands.
 *
 * Whatever the script, a rig requires that every frame which is sent is well formed, that every
 * message is printable, that every request completes exactly once and then leaves its tensors
 * alone, and that all reserved memory comes back. */
#pragma once

#include "shard/saving.h"
#include "store/store.h"
#include "tests/fuzz/rig/tamper.h"
#include "tests/fuzz/target.h"
#include "worker/worker.h"

#define SHARDS 2
#define WIRES (SHARDS + CLIENTS)
#define MOST_TAMPERINGS 8
#define JOB_NAME "fuzz"

typedef enum direction { TO_SHARD, TO_WORKER } direction;

typedef struct wire {
    endpoint ends[2];   /* by the direction that leads to each */
    struct client *far; /* if it leads to a worker, which then has the place of the shard */
    bool open, stalled[2];
    bool parting; /* one of the two workers has let go of it */
} wire;

typedef struct client {
    struct rig *rig;
    worker *worker;
    wire wires[WIRES];  /* to the shards, and then to the ranks from its own on */
    wire *links[WIRES]; /* by the worker's numbers, those that lead to ranks */
    const char *job;
    uint32_t join_flags;
    admission place;
    bool entered; /* and waits for the other ranks of a run with hosts */
    bool seated;  /* it may make requests */
    bool failing; /* its wires are yet to be closed, with these flags: */
    uint32_t farewell_flags;
    gkv_op batch[4];
    size_t batch_count;
    list tensors; /* of the batch */
} client;

typedef struct outcome {
    bool done;
    gkv_status status;
    uint64_t digest; /* of the outputs */
} outcome;

typedef struct rig {
    direction tampered; /* which frames DO_TAMPER is about */
    bool gives_up;      /* a client aborts at its first failure, as a trainer does */

    uint64_t now_us, frames_passed;
    uint32_t servers, lanes;
    shard *shards[SHARDS];
    budget memory[2];            /* of the jobs that scripts can reach, and of the others */
    client clients[CLIENTS + 1]; /* the last is beyond the reach of scripts */

    step tamperings[MOST_TAMPERINGS];
    size_t tampering_count;
    packet kept;
    uint32_t births[251]; /* of keys, by the remainder of their ids, as overheard */

    char directory[DIRECTORY_BYTES];
    store *stores[SHARDS];
    list disk_requests[SHARDS];

    list completed;
    size_t live_requests;
    outcome outcomes[(MOST_STEPS + 8) * CLIENTS]; /* of operations, as they were submitted */
    size_t outcome_count;
    fault first_failure;
} rig;

/* rig.c */
rig *rig_new(void); /* of two servers, unless `first_failure` says why not */
void rig_free(rig *r);
void rig_play(rig *r, const void *steps, size_t bytes);
void rig_settle(rig *r); /* moves frames until there are none */
void rig_note_failure(rig *r, const fault *why);

static inline uint32_t rig_shards(const rig *r)
{
    return r->servers * r->lanes;
}

static inline seat rig_seat(const rig *r, uint32_t index)
{
    return (seat){index / r->lanes, r->servers, index % r->lanes, r->lanes};
}

/* servers.c */
void servers_start(rig *r, arrangement as);
void servers_stop(rig *r, bool save);
bool servers_use_disk(rig *r); /* false if there was none */
void servers_remove_files(rig *r);
extern const logger checking_log;

/* wires.c */
bool wire_connect(client *c, uint32_t index);
bool wire_to_rank(client *c, client *other, link_role role);                   /* one of its ends */
void wires_close(client *c, const fault *why, const uint32_t *farewell_flags); /* all that it has */
bool wire_pass(rig *r, client *c, uint32_t index, direction to); /* false if it was idle */
void wire_close(rig *r, wire *w, direction near, const fault *why, const uint32_t *farewell_flags);

/* clients.c */
void client_join(client *c, const char *job, uint32_t rank, uint32_t size, uint32_t flags);
void client_regroup(client *c);
void client_end(client *c, ending how);
void client_dismantle(client *c);

/* operations.c, calls.c and orders.c */
void client_operate(client *c, const step *s);
void client_call(client *c, const step *s);
bool clients_follow_up(rig *r); /* on one completed request; false if there was none */
