/* A part, as the protocol sees it: what is stored of a key or collective, and who waits on it.
 * Offsets named `at` count from the part's first element. */
#pragma once

#include "shard/chore.h"

struct contribution;
struct open_round;
struct range;
struct waiter;

/* What differs between tensors, tables and each kind of collective. */
typedef struct part_kind {
    const char *call; /* a collective's name, as in "allreduce"; NULL for a key */
    uint8_t push_type;
    bool has_root; /* only that rank brings values, and the round cannot do without it */

    /* Takes one frame of a contribution, and notes whether it is done. */
    gkv_status (*take)(struct open_round *r, struct contribution *s, message *m, fault *err);

    /* Does some of the closing that is due. GKV_E_PENDING if there is more. */
    gkv_status (*close)(struct open_round *r, fault *err);

    /* For kinds that close by ranges: makes the result of one, and stores it. */
    bool (*reduce)(struct open_round *r, struct range *next);
    gkv_status (*sink)(struct open_round *r, struct range *next, fault *err);

    bool closes_by_pages; /* and not wherever the frontier has got to */

    /* For keys: sends what a pull asks for, and frees it. */
    void (*answer_pull)(struct waiter *w);
} part_kind;

extern const part_kind tensor_kind, table_kind, filed_kind;
const part_kind *collective_part_kind(collective_kind kind);

/* A result as its pull_codec encoded it. */
typedef struct packet {
    list link;
    frame frame;
    slice payload;
} packet;

typedef struct part {
    /* What every round looks at comes first, to take few lines of the cache. */
    job *job;
    uint64_t id;
    const part_kind *kind;
    const stored *data; /* NULL while it is only a name, and ranks wait here for its creator */
    struct open_round *round;
    uint64_t funded_run; /* for which `reserved_bytes` is known to be right; 0 if none */
    uint64_t era;
    uint32_t rounds; /* closed in that era */
    /* For the next round, of each hyperparameter and last of max_rows: 1 + the rank, or 0. */
    uint16_t configured_by[HYPER_FIRST_FIXED + 1];
    list packets; /* of the last round, for members that pull it after it has closed */
    list pins;    /* that share its pages */
    list waiters, in_waited_on;

    list link;
    uint64_t serial;
    uint64_t reserved_bytes; /* beyond what its slot has */
    uint64_t declared_run;
    uint32_t declared_rank;
    uint64_t written_by; /* the write.serial of the observer that last changed it */
    uint64_t set_in_run; /* of its last set; 0 if that was an observer's */
    uint64_t fences;     /* that the job had passed when it was made */
    uint64_t ticket;     /* its home numbers the attempts to create it in that run */
    chore eviction;      /* after max_rows has changed */
    char name[];
} part;

part *part_new(job *j, uint64_t id, const char *name, bool is_key); /* NULL when out of memory */

void part_take_data(part *p); /* whatever its slot has under its id */

/* Gives it its data, by a creation or an installation, and reserves all that it can come to need.
 */
gkv_status part_define(part *p, change c, fault *err);

/* What it needs beyond its slot's share, for a round of the live run. */
uint64_t part_bytes(const part *p);

/* As job_apply() and job_note(), for this part. */
gkv_status part_apply(part *p, change c, fault *err);
void part_note(part *p, change c);

/* Forgets all but its name and its waiters. */
void part_empty(part *p);

/* Frees it. Those who wait on it are refused with `why`. */
void part_remove(part *p, const fault *why);
void parts_remove(list *parts, const fault *why);

/* The ready key that a frame names, or NULL with the reason. */
part *part_find(const message *m, fault *err);

static inline bool part_is_key(const part *p)
{
    return !p->kind->call;
}

static inline bool part_is_ready(const part *p)
{
    return p->data && p->data->ready;
}

/* Whether its rounds reduce the ranks' values, so that some could be reduced beforehand. */
static inline bool part_sums(const part *p)
{
    return p->kind->reduce && !p->kind->has_root;
}

static inline bool part_is_sync(const part *p)
{
    return p->data->spec.consistency == CONSISTENCY_SYNC;
}

uint32_t part_next_round(part *p);
void part_drop_packets(part *p);

/* Checks that a frame's values come next after `cursor`, and keep to chunks and pages. */
gkv_status part_check_range(const part *p, const frame *f, uint64_t cursor, fault *err);

/* Gives a reference to a frame's values. An uncompressed payload is moved, to stay exclusive. */
gkv_status message_values(message *m, slice *values, fault *err);

/* Queues values for a peer, and takes the reference. */
void part_send(part *p, peer *to, const frame *f, slice values, packing how);
