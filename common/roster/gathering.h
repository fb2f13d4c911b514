/* The workers that wait for a job's next run.
 *
 * The first server of a job's list forms the run. Workers apply to the other servers too, but only
 * so that ranks whose lists of servers differ still meet somewhere, and can be told. */
#pragma once

#include "roster/stall.h"

typedef struct applicant {
    list link;
    peer *peer;
    uint32_t version; /* of its peer, which the model outlives */
    uint32_t call;
    uint64_t since_us, warned_us;
    application form; /* points into `payload` */
    size_t payload_bytes;
    uint8_t payload[];
} applicant;

typedef struct gathering {
    list applicants;
    applicant *model;           /* what the live run agreed on, for checking newcomers */
    uint64_t conflict_since_us; /* 0 while the applicants agree */
    uint32_t candidates;        /* the applicants that this shard is to form a run for */
    const peer *writer;         /* an observer that no run may begin before, or NULL */
} gathering;

void gathering_init(gathering *g);
void gathering_fini(gathering *g);

gkv_status applicant_new(applicant **out, peer *p, uint32_t call, slice payload, uint64_t now_us,
                         fault *err);
void gathering_add(gathering *g, applicant *a); /* takes it */
void gathering_remove(gathering *g, const peer *p);

/* Nobody has waited during a time in which this process did not run. */
void gathering_forgive(gathering *g, uint64_t pause_us, uint64_t now_us);

/* Whether it is this shard's to form a run for someone. */
bool gathering_waits(const gathering *g);

/* Whether enough have applied for a review to be worth its time. `current` is the live run, or
 * NULL. */
bool gathering_is_full(const gathering *g, const run *current);

/* Warns or dismisses those who have waited long or disagree. Then, if a run can be formed, fills in
 * `next`, with the id that its own must exceed, and returns true. */
bool gathering_review(gathering *g, const run *current, uint64_t now_us, entry *next);

/* Seats the applicants in `formed`, the run that the review asked for, and tells them. */
gkv_status gathering_admit(gathering *g, run *formed, bool regrouped, uint64_t now_us, fault *err);

void gathering_dismiss(gathering *g, const fault *why);

/* False if nobody waits. */
bool gathering_explain(const gathering *g, const run *current, stall *out);
