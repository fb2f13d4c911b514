/* Rounds: how pushes become updates.
 *
 * Each rank sends its contribution to a part in order, so one cursor says how far it has got. The
 * round is closed up to the lowest cursor, and every range is updated and answered as that frontier
 * passes it. A frame that is not at its rank's cursor is refused, so nothing can count twice.
 *
 * A worker holds a key's next push until its last round has closed, so a part has one round open.
 */
#pragma once

#include "shard/mirror.h"
#include "shard/waiter.h"

/* Values that wait to be summed in rank order, or that there is no point in copying. */
typedef struct held {
    struct held *next;
    uint64_t at, end;
    gkv_dtype dtype;
    slice values;
    debt *debt; /* in a backup, in their place */
} held;

void held_free(held *h);

/* What one rank gives to a round. */
typedef struct contribution {
    bool begun, done;
    bool blocks; /* it is one of the round's `blockers` */
    bool holds;  /* its values are held, and not added as they come */
    uint32_t flags;
    int32_t priority;
    double weight;        /* 0 if it brings nothing */
    double unused_weight; /* what it then adds to the divisor of a table's mean */
    uint64_t cursor;
    uint64_t batch, base_version;
    uint32_t bundles; /* as in its first frame */
    held *first_held, *last_held;
    row_frames rows;
    uint64_t pushes, step; /* under async */
} contribution;

/* What a relay gives to a round, for the ranks behind it. Those still begin their contributions
 * themselves, with their weights and flags, and only the values and results take the detour. */
typedef struct bundle {
    contribution values; /* whose weight only multiplies them */
    bool expected;       /* some rank has named it */
    strand strand;
    uint64_t taken; /* of the strand's elements */
    uint32_t relay, leg;
} bundle;

static inline bool bundle_counts(const bundle *b)
{
    return b->expected || b->values.begun;
}

#define EACH_BUNDLE(b, r)                                                                          \
    for (bundle * (b) = (r)->bundles; (b) && (b) < (r)->bundles + (r)->bundle_count; (b)++)

/* An async key keeps one for the whole era, for its contributions alone. */
typedef struct open_round {
    part *part;
    list link;
    uint32_t size;
    uint64_t working_bytes; /* if the run has more ranks than the part was made for */
    chore chore;            /* of closing */

    array sums;
    uint64_t summed; /* the sums are valid from `closed` up to here */
    uint64_t closed, frontier;

    /* So many contributions have yet to reach `needed`, without which the frontier cannot move.
     * Until they have, a frame costs no look at the other ranks. */
    uint32_t blockers;
    uint64_t needed;

    bundle *bundles; /* by number; NULL if there is no relay */
    uint32_t bundle_count;

    struct clipping *clipping; /* NULL unless its ranks ask for that */
    struct pile *pile;         /* of a table, while its rows are updated */

    bool sealed; /* everyone has begun, so it is known whether the round is skipped */
    bool skipped, updated, overflowed, orphaned, new_states;
    uint64_t base_version;

    /* Under async: the fewest pushes of a rank that counts, and how many have no more. */
    uint64_t least_pushes;
    uint32_t laggards;

    uint64_t opened_us;
    uint32_t last_rank; /* to begin so far */
    uint64_t last_began_us, next_to_last_began_us;
    contribution contributions[];
} open_round;

open_round *round_new(part *p); /* with no memory reserved for it; NULL when out of that */
gkv_status round_open(part *p, fault *err); /* unless it is */
void round_free(open_round *r);             /* accepts NULL */

/* Drops the open rounds, and starts the count again. */
void rounds_abandon(job *j);

static inline run *round_run(const open_round *r)
{
    return r->part->job->roster.run;
}

static inline shard *round_shard(const open_round *r)
{
    return r->part->job->shard;
}

/* Whether a round has updated some of the part and not yet the rest. */
static inline bool part_in_flux(const part *p)
{
    return p->round && p->round->sealed;
}

/* Whether the rank has pushed to it, and has not been lost. */
static inline bool round_counts(const open_round *r, uint32_t rank)
{
    return r->contributions[rank].begun && round_run(r)->members[rank].state != MEMBER_LOST;
}

/* Whether any rank counts. Accepts NULL. */
bool round_under_way(const open_round *r);

/* A transfer, or a step of the ring, is between two ranks alone. */
bool round_is_pairwise(const open_round *r);
bool round_includes(const open_round *r, uint32_t rank);

void round_name(const open_round *r, char *out, size_t out_bytes);

/* False if the round waits for nobody. */
bool round_explain(const open_round *r, stall *out);
