/* The inside of a replica. */
#pragma once

#include "replica/replica.h"
#include "replica/session.h"
#include "shard/mirror.h"

/* The records of the log. Those up to LOG_SUM come ahead of the event in which they are used. */
typedef enum log_kind {
    LOG_RANGE = 1,
    LOG_REFUSAL, /* by the budget */
    LOG_SUM,
    LOG_CONNECT,
    LOG_INPUT,
    LOG_OUTPUT,
    LOG_TRIM, /* the client has acknowledged outputs */
    LOG_CLOSE,
    LOG_TICK,
    LOG_FORGIVE,
    LOG_WORK,
    LOG_DISK,
    LOG_MARK, /* all later answers wait for the backup */
} log_kind;

/* Grows whenever a shard may answer the same events otherwise, or is carried otherwise. */
#define REPLICATION_FORMAT 1

/* The flags of a PROGRESS: what the backup has for good, and what troubles it at present. */
enum { HAS_SEED = 1 << 0, HAS_FILES = 1 << 1, HAS_MARK = 1 << 2 };
enum { IS_OVERDRAWN = 1 << 3, IS_CROWDED = 1 << 4, DISK_STALLS = 1 << 5 };

/* Once so much of blobs has gone, the text of the log follows that refers to them. */
#define FULL_BLOB_BYTES (4 * MIB)

/* The directory, on its way to a new backup. */
typedef struct file_transfer {
    bool under_way; /* the shard's own requests wait meanwhile */
    disk_request *request;
    writer names;
    size_t name_at;
    uint64_t offset;
} file_transfer;

/* The connection between the two copies. */
typedef struct tether {
    bool connected;
    void (*wake)(void *arg);
    void *wake_arg;
    fault ending; /* unless it is GKV_OK, it is to end */
    frame_queue urgent;
    frame_queue
        frames;  /* at the primary those to send, and at the backup the blobs that have come */
    writer text; /* of the log, or of the seed */
    uint32_t progress, troubles; /* the backup's flags */

    /* A primary's. */
    bool seeded; /* the seed has been taken, and events are logged */
    bool holds;  /* answers wait for the backup */
    uint64_t seed_bytes;
    uint64_t blob_bytes;   /* that `text` refers to */
    uint64_t queued_bytes; /* of `frames`, when the record in hand began */
    uint64_t excused_us;   /* when the backup's disk was last not to blame for a wait */
    uint64_t lost_us;      /* when the link ended */

    /* A backup's. */
    frame_queue sums; /* LOG_RANGE and LOG_SUM records */
    writer refusals;  /* LOG_REFUSAL records */
    size_t refusal_at;
    writer disk_news; /* numbers of the requests that it has done */
    bool owes_progress;
    uint64_t reserved_bytes; /* for the seed */
    uint64_t room_bytes;     /* for blobs and text that have come and cannot be read yet */
} tether;

struct replica {
    replica_config config;
    replica_standing standing;
    logger log; /* the shard's, which is silent in a backup */
    budget budget;
    uint64_t claims; /* on the budget, in the event in hand */
    shard *shard;
    pool *pool;
    mirror mirror;
    bool stopped;

    uint64_t now_us; /* by the shard's clock, which is its first primary's */

    list sessions;
    map by_id;
    list eager;   /* sessions for which the shard may have an output */
    list changed; /* in a backup, those that the primary has yet to hear of */
    size_t debt_count;
    bool collecting; /* it has taken over, and nothing happens until the debts are paid */

    /* Of the input in hand. */
    struct {
        session *from;
        bool summed, lacks_values;
    } input;

    tether tether;
    list disk_errands;
    uint64_t disk_number;
    file_transfer files;
};

static inline void replica_stir(const replica *r)
{
    r->config.stir(r->config.arg);
}

static inline void replica_set_time(replica *r, uint64_t own_now_us)
{
    r->now_us = max_u64(r->now_us, own_now_us + r->mirror.clock_offset_us);
}

/* ---- session.c ---- */

/* It has no connection yet. NULL when out of memory. */
session *session_new(replica *r, const session *like);
void session_make_eager(void *self); /* the shard may have an output for it */
void session_carry_visitor(carrier *c, session *s);
void session_carry_state(carrier *c, session *s);

/* The events of a session, which are the same in both copies. */
gkv_status session_take_input(session *s, const frame *f, slice *payload, fault *err);
gkv_status session_take_output(session *s, const output **out,
                               fault *err); /* NULL if it has none */
void session_trim(session *s, uint64_t acked_outputs);
void session_close(session *s, const fault *why);

uint64_t output_digest(const output *o);

/* ---- debts.c ---- */

debt *debt_new(session *from); /* for its input in hand; NULL when out of memory */
gkv_status debt_pay(session *from, uint64_t number, slice payload, fault *err);
void debts_disown(session *s); /* which is closing, so nobody will pay them */
bool debts_can_be_paid(const replica *r);

/* ---- serve.c ---- */

/* After each event of a primary: takes the shard's outputs, and goes on with what was waiting. */
void primary_settle(replica *r);

void session_release(session *s); /* with nobody to wait for, all of it is safe */
void session_wake(session *s);
void sessions_mind_absence(replica *r);
void sessions_end_views(replica *r);

/* ---- lead.c ---- */

/* Begins a record, unless there is no log. `*c` is for its fields. */
bool log_begin(replica *r, log_kind kind, carrier *c);
void log_end(replica *r, const carrier *c);
void log_event(replica *r, log_kind kind, uint64_t value);
void log_range(replica *r, uint64_t key, uint64_t at, size_t len);
void log_sum(replica *r, const void *values, size_t bytes);

bool answers_wait(const replica *r);
void seed_if_due(replica *r);

/* ---- follow.c ---- */

void follow_range(replica *r, uint64_t key, uint64_t at, size_t *len);
void follow_sum(replica *r, void *values, size_t bytes);
void progress_due(replica *r);
void follow_tick(replica *r, uint64_t own_now_us);
void break_copy(replica *r, const fault *why);

/* ---- verdicts.c ---- */

gkv_status verdicts_judge(budget *b, budget_claim claim, uint64_t bytes, fault *err);
void verdicts_take_refusal(replica *r, carrier *c);
uint32_t verdicts_shortages(const replica *r); /* of its daemon, as flags of a PROGRESS */

/* ---- replica.c ---- */

void tether_cut(replica *r, const fault *why); /* its connection ends at its next turn */
void tether_send_urgent(replica *r, const frame *f, const writer *body);
void tether_clear(tether *t);
void carry_replica(carrier *c, replica *r);

/* ---- errands.c ---- */

void errands_take(void *arg, disk_request *e); /* the shard's disk */
void errands_send(replica *r);
disk_errand *errand_find(const replica *r, uint64_t number);
void errand_hand_back(replica *r, disk_errand *e);

/* Each hands back what both disks have done: in a primary, and as its log says. */
void errands_settle(replica *r);
bool errands_play(replica *r, carrier *c); /* false if this disk has not done it */

bool errands_stall(const replica *r, uint64_t own_now_us); /* a backup's */
void errands_mind_backup(replica *r, uint64_t own_now_us);

/* ---- files.c ---- */

void files_begin(replica *r);
void files_go_on(replica *r); /* the backup has written the last piece */
gkv_status files_take(replica *r, const frame *f, slice payload, fault *err);
void files_disk_done(replica *r, disk_request *e);
void files_end(replica *r);
