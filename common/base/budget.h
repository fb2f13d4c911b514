/* A memory limit that several threads reserve against. A job's quota has the daemon's as parent. */
#pragma once

#include "base/fault.h"

#include <stdatomic.h>

typedef enum budget_claim { CLAIM_RESERVATION, CLAIM_LOAN, CLAIM_CACHE } budget_claim;

typedef struct budget {
    _Atomic uint64_t used_bytes;
    _Atomic uint64_t borrowed_bytes; /* of the rest, until a reservation needs it */
    _Atomic uint64_t cached_bytes;   /* of what is left then, until either needs it */
    uint64_t limit_bytes;
    const char *label; /* for messages: "the daemon's --max-memory" */
    struct budget *parent;

    /* Unless it is NULL, this decides each claim in place of the limits, and takes what it grants.
     * Whether the budget is overdrawn or crowded comes as a claim for a loan or cache of 0. */
    gkv_status (*judge)(struct budget *b, budget_claim claim, uint64_t bytes, fault *err);
} budget;

/* Reserves from the budget and all its parents, or from none. A NULL budget has no limit. */
gkv_status budget_reserve(budget *b, uint64_t bytes, fault *err);
void budget_release(budget *b, uint64_t bytes);

/* Reserves, even past the limit. */
void budget_force(budget *b, uint64_t bytes);

/* What is borrowed never makes a reservation fail. The budget is then overdrawn instead, and the
 * borrowers must give way. */
gkv_status budget_borrow(budget *b, uint64_t bytes, fault *err);
void budget_repay(budget *b, uint64_t bytes);
bool budget_is_overdrawn(budget *b);

/* A cache takes only what is free, and stands in nobody's way, not even a borrower's. It must go
 * once the budget is crowded. */
bool budget_cache(budget *b, uint64_t bytes);
void budget_uncache(budget *b, uint64_t bytes);
bool budget_is_crowded(budget *b);

/* Neither asks the judge. The first goes by the limits, and the second even past them. */
gkv_status budget_decide(budget *b, budget_claim claim, uint64_t bytes, fault *err);
void budget_grant(budget *b, budget_claim claim, uint64_t bytes);
