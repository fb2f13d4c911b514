/* How a backup follows a round without the ranks' values.
 *
 * A backup is a second shard that gets all of its primary's events. Of a frame that only goes into
 * a sum, it gets just the header, and later the sum. So it costs the primary's link one gradient,
 * and not one for each rank. Until then the values are a *debt*, which their sender pays if the
 * primary is lost. */
#pragma once

#include "shard/shard.h"

typedef struct debt {
    struct held *held;
    frame frame;
    void (*settled)(struct debt *d); /* the shard has no more use for the values */
} debt;

typedef struct mirror {
    /* The frame in hand goes into a sum. In a backup that lacks its values, gives their debt. */
    debt *(*summing)(struct mirror *m);

    /* A range is about to close. A primary tells its length, and a backup is told. */
    void (*range)(struct mirror *m, uint64_t key, uint64_t at, size_t *len);

    /* In a backup, this gives the range's sum and returns true. */
    bool (*take_sum)(struct mirror *m, void *values, size_t bytes);
    void (*give_sum)(struct mirror *m, const void *values, size_t bytes);

    uint64_t clock_offset_us; /* by which the shard's clock is ahead of this machine's; it wraps */
} mirror;

/* The caller then frees the debt. */
gkv_status shard_pay(shard *s, debt *d, slice payload, fault *err);

/* For debts that will never be paid: fails the live runs, and closes nothing more of them. */
void shard_default(shard *s, const fault *why);
