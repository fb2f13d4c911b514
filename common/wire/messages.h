/* The payloads that are more than a field or two. A decoded message points into its payload, and a
 * reader ignores fields that a later version has appended. */
#pragma once

#include "schema/placement.h"
#include "schema/spec.h"
#include "wire/frame.h"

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

/* The reply to ENTER: the job as the shard had it when the run began. */
typedef struct job_state {
    uint64_t birth; /* the same on all shards of a job; 0 if there is none */
    uint64_t keys;
    bool clean;   /* every run that changed it ended with every rank's close */
    bool touched; /* it holds more than the values that its ranks declared */
    bool durable; /* the shard can keep checkpoints */
} job_state;

void put_job_state(writer *w, const job_state *state);
gkv_status get_job_state(reader *r, job_state *state, fault *err);

/* Something that all ranks of a run must agree on, and how to show it when they do not. */
typedef struct term {
    uint64_t value;
    const char *text;
} term;

#define MAX_TERMS 12
#define TERM_TEXT_BYTES 400
#define ADDRESS_TEXT_BYTES 96

/* JOIN: asks for a place in the next run. Its entry has no run yet. */
typedef struct application {
    entry entry;
    uint32_t min_workers;
    uint64_t warning_us, patience_us;
    const char *address; /* where this rank listens, in allreduce mode */
    uint32_t term_count;
    term terms[MAX_TERMS];
} application;

void put_application(writer *w, const application *a);
gkv_status get_application(reader *r, application *a, fault *err);

/* The reply to JOIN, followed by each rank's address as a text. */
typedef struct admission {
    uint64_t run;
    uint32_t rank, size;
    bool regrouped;
} admission;

void put_admission(writer *w, const admission *a);
gkv_status get_admission(reader *r, admission *a, fault *err);

/* CREATE, DECLARE, and each record of LIST: one part of a key. DECLARE's reply is the same. */
typedef struct part_info {
    const char *name;
    uint64_t first, len;
    uint64_t version;
    uint32_t birth;
    bool torn;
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
} collective_kind;

/* OPEN: one part of a collective, ahead of the sender's contribution to it. It is sent with every
 * call, so it is binary where a key's declaration is text. */
typedef struct collective {
    const char *name;
    uint64_t first, len;
    uint8_t kind;
    uint32_t root;
    uint32_t pair[2]; /* the only ranks in a step of the ring; otherwise both RANK_ANY */
} collective;

void put_collective(writer *w, const collective *c, const key_spec *spec);
gkv_status get_collective(reader *r, collective *c, key_spec *spec, fault *err);

void put_hyper_change(writer *w, const hyper_change *change);
gkv_status get_hyper_change(reader *r, hyper_change *change, fault *err);

static inline reader reader_of(const void *data, size_t len)
{
    return (reader){.data = data, .len = len};
}
