/* The workers that wait for a job's next run.
 *
 * The first server of a job's list forms the run. Workers apply to the other servers too, but only
 * so that ranks whose lists of servers differ still meet somewhere, and can be told. */
#pragma once

#include "roster/stall.h"

typedef struct applicant {
    list link;
    peer *peer;
    uint32_t call;
    uint64_t since_us, warned_us;
    application form; /* points into `payload` */
    uint8_t payload[];
} applicant;

typedef struct gathering {
    list applicants;
    applicant *model;           /* what the live run agreed on, for checking newcomers */
    uint64_t conflict_since_us; /* 0 while the applicants agree */
} gathering;

void gathering_init(gathering *g);
void gathering_fini(gathering *g);

gkv_status applicant_new(applicant **out, peer *p, uint32_t call, slice payload, uint64_t now_us,
                         fault *err);
void gathering_add(gathering *g, applicant *a); /* takes it */
void gathering_remove(gathering *g, const peer *p);

/* Whether it is this shard's to form a run for someone. */
bool gathering_waits(const gathering *g);

/* Warns or dismisses those who have waited long or disagree. Then, if a run can be formed, fills in
 * `next` but for its id and returns true. `current` is the live run, or NULL. */
bool gathering_review(gathering *g, const run *current, uint64_t now_us, entry *next);

/* Seats the applicants in `formed`, the run that the review asked for, and tells them. */
gkv_status gathering_admit(gathering *g, run *formed, bool regrouped, uint64_t now_us, fault *err);

void gathering_dismiss(gathering *g, const fault *why);

/* False if nobody waits. */
bool gathering_explain(const gathering *g, const run *current, stall *out);
