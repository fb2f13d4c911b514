/* Judges what the ranks and observers are told, by the product's promises. */
#pragma once

#include "tests/sim/world.h"

/* What an async key had surely counted when a read of it began. */
typedef struct tally {
    uint32_t pushes[MAX_ACTORS];
} tally;

/* A tensor that the library has filled. */
typedef struct reading {
    uint32_t key;
    uint32_t step; /* a rank's comes after this one; an observer's after this one or a later one */
    gkv_tensor tensor;
    gkv_result result;
    bool of_round; /* it is a pushpull's, and tells who skipped */
    tally floor;
    bool with_residuals; /* so that even a lossy key is exact */
    uint64_t first;      /* of a block */
} reading;

/* Each actor counts its pushes in one byte of every element. */
void tally_pattern(const actor *a, pattern *out);
tally tally_acked(const attempt *t, uint32_t k);

/* Values (values.c). */
void judge_reading(actor *a, const reading *r);
void judge_observation(const attempt *t, const reading *readings, size_t count);
void judge_rounds_before_barrier(const actor *a);

/* Each rank tells what its codec still owes of the balanced key, which it has read at the end. */
void judge_balance(attempt *t, const reading *r, const float *residual);

/* Outcomes (outcomes.c). */
void judge_opening(actor *a, bool resumed);
void judge_arrival(const actor *a); /* at a barrier */
void judge_barrier(const actor *a);
void judge_failure(actor *a, gkv_status status, const char *message, uint64_t began_us);
