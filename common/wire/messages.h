/* The payloads that are more than a field or two. A decoded message points into its payload, and a
 * reader ignores fields that a later version has appended. */
#pragma once

#include "math/squares.h"
#include "schema/placement.h"
#include "schema/spec.h"
#include "schema/strand.h"
#include "wire/frame.h"
#include "wire/grant.h"

typedef enum if_exists { IF_EXISTS_RESUME, IF_EXISTS_REPLACE, IF_EXISTS_FAIL } if_exists;
typedef enum on_loss { ON_LOSS_FAIL, ON_LOSS_CONTINUE } on_loss;

#define RANK_ANY UINT32_MAX

/* ENTER: a client's place in a job. An observer's `run` is 0. */
typedef struct entry {
    const char *job;
    uint64_t run;
    uint32_t rank, size;
    seat seat;
    uint8_t if_exists, on_loss;
    bool temporary, deterministic;
    bool regrouped; /* the run carries on from the one before it */
    bool is_view;   /* an observer wants an empty job of its own, to read a checkpoint into */
} entry;

void put_entry(writer *w, const entry *e);
gkv_status get_entry(reader *r, entry *e, fault *err);

/* What one lane of a slot knows of a job: the reply to REPORT, BEGIN_WRITE and ENTER. A member is
 * told what its run found. Version 1 has the first five. */
typedef struct slot_report {
    uint64_t birth; /* the same in all slots of a job; 0 if there is none */
    uint64_t keys;
    bool clean;   /* every run that changed it ended with every rank's close */
    bool touched; /* it holds more than the values that its ranks declared */
    bool durable; /* it can keep checkpoints */

    uint64_t last_id;           /* of a run or write: the next must have a larger one */
    uint64_t joined, witnessed; /* see slot/history.h */
    uint64_t birth_offer;       /* for writers that make the job at the same time to agree on */
    bool running;
    bool written; /* by an observer that the asker must not overlap */
    bool has_checkpoints;
    bool forgotten;  /* its data directory says that it held the job, and it no longer does */
    bool incomplete; /* an observer began to replace the job, and has not finished */
    char unfinished[PEER_TEXT_BYTES]; /* a key that an observer left half written, or "" */
} slot_report;

/* An id above `last`. The calendar, from which `wish` comes, makes it unlikely that one which every
 * slot has forgotten comes again. Where it has gone back, it still picks the stride. */
static inline uint64_t id_after(uint64_t last, uint64_t wish)
{
    return wish > last ? wish : last + 1 + wish % 65521;
}

void put_slot_report(writer *w, const slot_report *report, uint32_t version);
gkv_status get_slot_report(reader *r, slot_report *report, fault *err);

/* CONFIRM: what a run's leader, or an observer that writes, has found out about all the slots. */
typedef struct confirmation {
    uint64_t id;    /* of the run or write, which the slot now has joined; or 0 */
    uint64_t birth; /* unless it is 0, the job is made with this */
    uint32_t flags;
} confirmation;

enum {
    CONFIRM_WITNESSED = 1 << 0, /* every slot has joined it */
    CONFIRM_TOUCHED = 1 << 1,
    CONFIRM_INCOMPLETE = 1 << 2, /* the sender begins to replace the job */
    CONFIRM_WHOLE = 1 << 3,      /* the job has been replaced, or put in order */
    CONFIRM_FINISHED = 1 << 4,   /* all of the sender's writes have reached all their slots */
    CONFIRM_END_WRITE = 1 << 5,
};

void put_confirmation(writer *w, const confirmation *c);
gkv_status get_confirmation(reader *r, confirmation *c, fault *err);

/* Something that all ranks of a run must agree on, and how to show it when they do not. */
typedef struct term {
    uint64_t value;
    const char *text;
} term;

#define MAX_TERMS 12
#define TERM_TEXT_BYTES 400
#define ADDRESS_TEXT_BYTES 96
#define LINKS_TEXT_BYTES 200

/* JOIN: asks for a place in the next run. Its entry has no run yet. */
typedef struct application {
    entry entry;
    uint32_t min_workers;
    uint64_t warning_us, patience_us;
    const char *address; /* where this rank listens, in allreduce mode */
    uint32_t term_count;
    term terms[MAX_TERMS];
    /* These two are left out if both are 0. */
    uint64_t last_id; /* the largest that a slot has reported */
    uint64_t machine; /* see schema/topology.h */
} application;

void put_application(writer *w, const application *a);
gkv_status get_application(reader *r, application *a, fault *err);

/* The reply to JOIN, followed by each rank's address as a text, and from version 2 by each rank's
 * machine. */
typedef struct admission {
    uint64_t run;
    uint32_t rank, size;
    bool regrouped;
} admission;

void put_admission(writer *w, const admission *a);
gkv_status get_admission(reader *r, admission *a, fault *err);

/* Who left a part half written. These numbers go into checkpoints. */
typedef enum tear { TORN_NOT, TORN_BY_RUN, TORN_BY_OBSERVER } tear;

/* CREATE, DECLARE, and each record of LIST: one part of a key. DECLARE's reply is the same. */
typedef struct part_info {
    const char *name;
    uint64_t first, len;
    uint64_t version;
    uint32_t birth;
    tear torn;
    key_spec spec;         /* with its hyperparameters as configured */
    hyper_change declared; /* those that were declared otherwise */
    uint64_t steps;        /* that its optimizer has taken */
    uint8_t arrays;        /* bit i: it has gkv_array i */
    bool loose, adopted, exact;
    uint64_t batch; /* the tag of its last write */
} part_info;

void put_part_info(writer *w, const part_info *info);
gkv_status get_part_info(reader *r, part_info *info, fault *err);

/* PULL: the elements from the frame's offset to `end`, once the version is at least `least`. The
 * shard waits for the version `aim` too, but for neither of them beyond `patience_us`. */
typedef struct pull_request {
    uint64_t end;
    uint64_t least, aim;
    uint64_t patience_us;
} pull_request;

void put_pull_request(writer *w, const pull_request *p);
gkv_status get_pull_request(reader *r, pull_request *p, fault *err);

typedef enum collective_kind {
    COLLECTIVE_ALLREDUCE = 1,
    COLLECTIVE_BROADCAST,
    COLLECTIVE_BARRIER,
    COLLECTIVE_GATHER, /* each rank brings a run of the elements, and the others are zeros */
    COLLECTIVE_REDUCE_SCATTER, /* each rank gets its block of the result */
    COLLECTIVE_TRANSFER,       /* a broadcast to one rank */
} collective_kind;

/* OPEN: one part of a collective, ahead of the sender's contribution to it. It is sent with every
 * call, so it is binary where a key's declaration is text. */
typedef struct collective {
    const char *name;
    uint64_t first, len;
    uint8_t kind;
    uint32_t root;
    uint32_t
        pair[2]; /* the only ranks in a transfer or a step of the ring; otherwise both RANK_ANY */
} collective;

#define MOST_OPENING_BYTES (GKV_MAX_KEY_BYTES + 256)

void put_collective(writer *w, const collective *c, const key_spec *spec);
gkv_status get_collective(reader *r, collective *c, key_spec *spec, fault *err);

/* OFFER: a strand of one part of a round, as its sender gives it to a relay. */
typedef struct consignment {
    uint32_t shard;
    uint64_t first; /* the part's, in a tensor of `total` */
    uint64_t total;
    strand strand;
    uint32_t turn; /* picks its relay in each group */
    bool everyone; /* it is summed over all groups, and not only the sender's */
    gkv_dtype dtype;
    reduce_op reduce;
    codec_params codec; /* for the sum */
    bool zstd;
    double pace;    /* of its flows, from 0 to 1 */
    uint64_t call;  /* of a collective: a hash of all else that its ranks must agree on */
    reader opening; /* of a collective: the payload of its OPEN */
} consignment;

void put_consignment(writer *w, const consignment *c); /* the caller appends the opening */
gkv_status get_consignment(reader *r, consignment *c, fault *err);

/* SQUARES: its limbs that are not 0. Reading adds them. */
void put_squares(writer *w, const squares *s);
gkv_status add_squares(reader *r, squares *s, fault *err);

void put_hyper_change(writer *w, const hyper_change *change);
gkv_status get_hyper_change(reader *r, hyper_change *change, fault *err);

static inline reader reader_of(const void *data, size_t len)
{
    return (reader){.data = data, .len = len};
}
