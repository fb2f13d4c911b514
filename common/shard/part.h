/* A part: the run of one key's elements that this shard holds, or of a collective's while it lasts.
 * Offsets named `at` count from the part's first element. */
#pragma once

#include "shard/job.h"
#include "slot/array.h"

typedef enum part_state {
    PART_WANTED,  /* only a name: ranks wait here for the one that is to create it */
    PART_FILLING, /* its creator is sending the first value */
    PART_READY,
} part_state;

/* A result as its pull_codec encoded it. */
typedef struct packet {
    list link;
    frame frame;
    slice payload;
} packet;

/* The frames of rows that one operation on a table has brought so far. */
typedef struct row_frames {
    struct row_frame *first, *last;
    size_t count; /* of rows */
} row_frames;

typedef struct part {
    job *job;
    list link;
    uint64_t id, serial;
    part_state state;
    bool home;
    bool loose;   /* made by a set, so the first declaration may give it options */
    bool adopted; /* and one has */
    uint32_t birth;
    uint64_t first, len;
    uint64_t reserved_bytes;

    key_spec spec; /* as declared */
    uint64_t declared_run;
    uint32_t declared_rank;
    uint64_t ticket;       /* its home numbers the attempts to create it in that run */
    collective collective; /* its kind is 0 for a key */

    double hyper[HYPER_COUNT];                 /* as configured */
    uint16_t configured_by[HYPER_FIRST_FIXED]; /* for the next round: 1 + the rank, or 0 */

    array arrays[ARRAY_COUNT];
    struct table *table; /* NULL unless it is a table's */
    uint64_t version, steps, batch;
    bool torn;
    bool exact;   /* the value comes from an init or a set */
    list packets; /* of the last round, for members that pull it after it has closed */

    uint64_t era;
    uint32_t rounds; /* closed in that era */
    struct open_round *round;
    list waiters;
    char name[];
} part;

part *part_new(job *j, uint64_t id, const char *name, bool is_key); /* NULL when out of memory */

/* Gives it its place and options, and reserves all the memory that it can come to need. */
gkv_status part_define(part *p, const key_spec *spec, uint64_t first, uint64_t len, fault *err);

/* Brings the reservation in line with the live run. */
gkv_status part_reserve(part *p, fault *err);

void part_set_state(part *p, part_state state);

/* Forgets all but its name and its waiters. */
void part_empty(part *p);

/* Frees it. Those who wait on it are refused with `why`. */
void part_remove(part *p, const fault *why);
void parts_remove(list *parts, const fault *why);

/* The ready part that a frame names, or NULL with the reason. */
part *part_find(const message *m, fault *err);

gkv_dtype part_accumulator(const part *p);
bool part_has_master(const part *p);
uint32_t part_next_round(part *p);
void part_drop_packets(part *p);

/* Whether a round has updated some of it and not yet the rest. */
bool part_in_flux(const part *p);

/* Checks that a frame's values come next after `cursor`, and keep to chunks and pages. */
gkv_status part_check_range(const part *p, const frame *f, uint64_t cursor, fault *err);

/* Gives a reference to a frame's values. An uncompressed payload is moved there, to stay exclusive.
 */
gkv_status message_values(message *m, slice *values, fault *err);

/* Queues values for a peer, and takes the reference. */
void part_send(part *p, peer *to, const frame *f, slice values, packing how);

/* ---- Operations that wait on a part ---- */

typedef enum waiter_kind {
    WAIT_DECLARE,
    WAIT_CREATE,
    WAIT_SET,
    WAIT_PULL,
    WAIT_ROWS, /* for the rest of its frames */
} waiter_kind;

typedef struct waiter {
    waiter_kind kind;
    peer *peer;
    part *part;
    list in_part, in_job;
    frame asked;
    uint64_t since_us;
    row_frames rows;
    union {
        part_info declared; /* its name is not kept */
        pull_request pull;
        struct {
            array value;
            uint64_t cursor, reserved_bytes;
            bool whole;
        } set;
    };
} waiter;

waiter *waiter_new(waiter_kind kind, peer *from, part *p, const frame *asked);
waiter *waiter_find(const part *p, waiter_kind kind, const peer *from); /* NULL: from anyone */
void waiter_free(waiter *w);

/* Drops a peer's waiters unanswered, and the keys that it was creating. */
void waiters_forget(job *j, const peer *p);

/* After the members have changed. */
void waiters_reconsider(job *j);

/* declare.c */
gkv_status handle_declare(message *m, fault *err);
gkv_status handle_create(message *m, fault *err);
gkv_status handle_commit(message *m, fault *err);
gkv_status handle_delete(message *m, fault *err);
gkv_status handle_configure(message *m, fault *err);
gkv_status handle_mend(message *m, fault *err);
void declarations_settle(part *p); /* frees a wanted part that nobody waits on */
void part_describe(const part *p, part_info *out);
bool declarations_explain(const part *p, stall *out);

/* access.c */
gkv_status handle_set(message *m, fault *err);
gkv_status handle_pull(message *m, fault *err);
gkv_status pull_begin(peer *from, part *p, const frame *asked, const pull_request *request,
                      fault *err);
void access_settle(part *p); /* serves the sets and pulls that no longer have to wait */
void pulls_expire(job *j);

/* cut.c */
snapshot *job_snapshot(const job *j); /* NULL when out of memory */

/* Replaces the job's parts with the snapshot's, which it empties. */
gkv_status job_install(job *j, snapshot *c, bool keep_unused, uint64_t *rounds_lost, fault *err);

/* checkpoint.c */
gkv_status handle_cut(message *m, fault *err);
gkv_status handle_await(message *m, fault *err);
gkv_status handle_catalog(message *m, fault *err);
gkv_status handle_verify(message *m, fault *err);
gkv_status handle_load(message *m, fault *err);
gkv_status handle_install(message *m, fault *err);
gkv_status handle_prune(message *m, fault *err);
gkv_status job_erase_checkpoints(message *m, fault *err); /* answers when that is done */
void job_drop_state_keys(job *j);
void job_unstage(job *j);
void job_release_written(job *j); /* so that updates need not copy what is already on the disk */

/* inspect.c */
gkv_status handle_list(message *m, fault *err);
gkv_status handle_summarize(message *m, fault *err);
gkv_status handle_jobs(message *m, fault *err);
gkv_status handle_why(message *m, fault *err);
