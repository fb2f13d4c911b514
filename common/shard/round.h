/* Rounds: how pushes become updates.
 *
 * Each rank sends its share of a part in order, so one cursor says how far it has got. The round is
 * closed up to the lowest cursor, and every range is updated and answered as that frontier passes
 * it. A frame that is not at its rank's cursor is refused, which is why nothing can count twice.
 *
 * A worker holds a key's next push until its last round has closed, so a part has one round open.
 */
#pragma once

#include "shard/part.h"

/* Values that wait to be summed in rank order, or that there is no point in copying. */
typedef struct held {
    struct held *next;
    uint64_t at, end;
    gkv_dtype dtype;
    slice values;
} held;

/* One rank's contribution. */
typedef struct contribution {
    bool begun, done;
    bool holds; /* its values are held, and not added as they come */
    uint32_t flags;
    int32_t priority;
    double weight; /* 0 if it brings nothing */
    uint64_t cursor;
    uint64_t batch, base_version;
    held *first_held, *last_held;
    row_frames rows;
    uint64_t pushes, step; /* under async */
} contribution;

/* An async key keeps one for the whole era, for its shares alone. */
typedef struct open_round {
    part *part;
    list link;
    uint32_t size;

    array sums;
    uint64_t summed; /* the sums are valid from `closed` up to here */
    uint64_t closed;

    bool sealed; /* everyone has begun, so it is known whether the round is skipped */
    bool skipped, updated, overflowed, orphaned, new_states;
    uint64_t base_version;

    uint64_t opened_us;
    uint32_t last_rank; /* to begin so far */
    uint64_t last_began_us, next_to_last_began_us;
    contribution contributions[];
} open_round;

/* Unless they break the protocol, these two fail the run when they fail. */
gkv_status handle_open(message *m, fault *err);
gkv_status handle_push(message *m, fault *err);

void round_free(open_round *r); /* accepts NULL */
bool round_under_way(const open_round *r);

/* After the members have changed. A failure must end the run. */
gkv_status rounds_reconsider(job *j, fault *err);

/* Drops the open rounds, and starts the count again. */
void rounds_abandon(job *j);

/* Whether a rank is too far ahead of the slowest to pull an async key. */
bool round_holds_back(const part *p, const peer *puller);

/* False if the round waits for nobody. */
bool round_explain(const open_round *r, stall *out);

/* Between push.c, which takes contributions in, and close.c. */
bool round_includes(const open_round *r, uint32_t rank);
gkv_status round_advance(open_round *r,
                         fault *err); /* may free the round, and a collective's part */
void round_name(const open_round *r, char *out, size_t out_bytes);
void round_send_skipped(const open_round *r, peer *to, const writer *ranks);
