/* The inside of a worker.
 *
 * Each key has a queue of operations, and only the one at its head runs. That alone keeps one
 * rank's calls in order, holds a push until the previous round has closed, and lets keys pass each
 * other. A running operation is a chain of steps: each sends frames, and names what to do `then`.
 */
#pragma once

#include "base/map.h"
#include "wire/payload.h"
#include "worker/pacer.h"
#include "worker/worker.h"

/* Where collectives go, if not where keys of their names would. */
typedef struct spread {
    bool ranks_have_shards; /* from this link on: */
    uint32_t first_rank;
    portion *portions;
    uint32_t portion_count;
    bool checkpoints; /* the job can have some */
} spread;

struct worker {
    worker_config config;
    scratch tools;
    uint64_t now_us; /* of the event in hand */
    fault failure;

    layout layout; /* of the slots, whose shards have the first links */
    spread spread;
    struct worker_link **links;
    uint32_t link_count, shard_count;
    struct relay *relay; /* NULL if every rank sends for itself */
    span *spans;         /* scratch, one per shard */
    pacer network_pacer, host_pacer;

    uint64_t history;    /* alike on all ranks, and new with each run or restore */
    uint32_t rank, size; /* 0 of 0 outside a run */
    uint8_t epoch;
    uint64_t era; /* grows whenever the count of rounds starts again */
    bool draining;
    uint64_t drained_us; /* when the last drain ended */

    map keys;
    list all_keys;
    list ready; /* keys whose first operation may be able to start */
    bool settling;
    list requests;
    uint64_t next_serial;
    map calls;
    uint32_t next_call;
    op *fence; /* that waits for the operations that hold it */
    uint64_t copied_bytes;
    uint64_t toiled_elems; /* since it last said that it is toiling */

    list in_flight; /* operations that await answers, by when they last made progress */
    uint64_t warned_us, stalled_us, trimmed_us;
    char stalled[GKV_MAX_KEY_BYTES + 32]; /* what the last WHY was about */
};

static inline worker *worker_of(const op *o)
{
    return o->request->worker;
}
