/* What a worker knows of a key, and the queue of the key's operations. */
#pragma once

#include "worker/state.h"

/* Of a key, since the count of rounds last started again. */
typedef struct era_counts {
    uint64_t era;
    uint32_t rounds;
    uint32_t batches[2]; /* with pushes, and of sets alone */
    bool pulled;         /* a table's rows; */
    uint64_t spread;     /* and its shards' versions were at most so far apart */
} era_counts;

/* A key, or the name of a collective. */
typedef struct key {
    uint64_t id;
    list link, in_ready;
    list ops;
    size_t users;           /* operations that point to it */
    size_t declarations;    /* inits and deletes among them */
    uint64_t pushed_serial; /* of the last request that pushes it */
    op *last_push;          /* valid while its request, of this serial, is being admitted: */
    uint64_t pushed_by;

    bool has_priority; /* from an init of this worker's, which outlasts a restore */
    bool known;        /* whether what follows is */
    uint32_t birth;
    uint64_t learned_serial; /* of the last request that had been made by then */
    era_counts counts;

    float *residual; /* what the codec has yet to send */
    uint64_t residual_len;
    bool restored; /* from a checkpoint, so it may have something of elements that now go to a relay
                    */
    uint8_t *base; /* the value at `base_version`, which pulled changes are added to */
    uint64_t base_version;
    bool has_base;

    key_spec spec;
} key;

static inline era_counts *key_counts(const worker *w, key *k)
{
    if (k->counts.era != w->era)
        k->counts = (era_counts){w->era};
    return &k->counts;
}

/* Of the array that a set or pull is about. */
static inline gkv_dtype op_dtype(const op *o)
{
    gkv_dtype dtype = o->key->spec.dtype;
    return o->args.array == GKV_ARRAY_VALUE ? dtype : dtypes[dtype].accumulator;
}

static inline op *key_head(const key *k)
{
    return LIST_HEAD_OF(&k->ops, op, in_key);
}

key *key_obtain(worker *w, uint64_t id); /* NULL when out of memory */
void key_free(worker *w, key *k);
void keys_free(worker *w);

/* Makes it if there is none of that length. NULL when out of memory. */
float *key_residual(key *k, uint64_t len);

/* It will be looked up again when it is next used. */
void key_forget(key *k);

/* Its first operation may be able to start. */
void key_nudge(worker *w, key *k);

/* Takes the operation out of the queue, unfinished; and puts it back, next or `last`. */
void op_step_aside(op *o);
void op_requeue(op *o, bool last);

/* The priority of the operation's frames. */
static inline int32_t op_priority(const op *o)
{
    return (int32_t)((uint32_t)o->key->spec.priority + (uint32_t)o->args.priority);
}
