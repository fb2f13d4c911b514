/* What shards tell an inspector. A decoded report points into its payload. */
#pragma once

#include "math/summary.h"
#include "wire/messages.h"

/* The most elements that one SUMMARIZE may cover. */
#define SUMMARIZE_ELEMS (4 * PAGE_ELEMS)

void put_summary(writer *w, const summary *s, const uint64_t bins[GKV_HISTOGRAM_BINS]);
void get_summary(reader *r, summary *s, uint64_t bins[GKV_HISTOGRAM_BINS]);

/* The reply to JOBS has, for each job, this, a record of rank reports and one of wait reports. */
typedef struct job_report {
    const char *name, *state, *failure;
    bool temporary;
    bool leads; /* this is the shard that forms its runs */
    uint32_t size;
    uint64_t keys, value_bytes, memory_bytes, rounds, bytes_in, bytes_out;
    /* From version 2: */
    bool has_checkpoint;
    uint64_t checkpoint_age_s, failed_checkpoints;
    const char *checkpoint_failure;
} job_report;

typedef struct rank_report {
    uint32_t rank, pid;
    const char *name, *host, *address, *state;
    uint64_t since_push_us; /* UINT64_MAX if it never pushed */
    uint64_t kept_waiting_us;
    /* From version 2, as the rank has described itself: */
    uint32_t group; /* the lowest rank that it sums with, or RANK_ANY */
    const char *links;
    bool same_links; /* as in the report before, and so left out */
} rank_report;

typedef struct wait_report {
    const char *key, *text;
    uint64_t round, waiting_us;
    uint32_t missing_count;
    const void *missing; /* ranks as u32, not aligned */
} wait_report;

void put_job_report(writer *w, const job_report *job, uint32_t version);
void put_rank_report(writer *w, const rank_report *rank);
void put_wait_report(writer *w, const wait_report *wait);

/* Each returns false at the end of the reader, or when it has failed. */
bool get_job_report(reader *r, job_report *job);
bool get_rank_report(reader *r, rank_report *rank);
bool get_wait_report(reader *r, wait_report *wait);
