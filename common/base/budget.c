#include "base/budget.h"

#include "base/text.h"

static bool take(budget *b, uint64_t bytes)
{
    uint64_t used = atomic_load(&b->used_bytes);
    do {
        if (used > b->limit_bytes || bytes > b->limit_bytes - used)
            return false;
    } while (!atomic_compare_exchange_weak(&b->used_bytes, &used, used + bytes));
    return true;
}

static gkv_status refuse(const budget *b, uint64_t bytes, uint64_t taken_bytes, fault *err)
{
    return fault_set(err, GKV_E_MEMORY, "needs %s of memory, but %s is %s and %s is in use",
                     text_size(bytes).text, b->label, text_size(b->limit_bytes).text,
                     text_size(taken_bytes).text);
}

static gkv_status reserve(budget *b, uint64_t bytes, fault *err)
{
    for (budget *level = b; level; level = level->parent) {
        if (take(level, bytes))
            continue;
        for (budget *taken = b; taken != level; taken = taken->parent)
            taken->used_bytes -= bytes;
        return refuse(level, bytes, level->used_bytes, err);
    }
    return GKV_OK;
}

gkv_status budget_decide(budget *b, budget_claim claim, uint64_t bytes, fault *err)
{
    if (claim == CLAIM_RESERVATION)
        return reserve(b, bytes, err);
    for (const budget *level = b; level; level = level->parent) {
        uint64_t taken = level->used_bytes + level->borrowed_bytes +
                         (claim == CLAIM_CACHE ? level->cached_bytes : 0);
        if (taken > level->limit_bytes || bytes > level->limit_bytes - taken)
            return refuse(level, bytes, taken, err);
    }
    budget_grant(b, claim, bytes);
    return GKV_OK;
}

void budget_grant(budget *b, budget_claim claim, uint64_t bytes)
{
    for (; b && bytes > 0; b = b->parent)
        *(claim == CLAIM_RESERVATION ? &b->used_bytes
          : claim == CLAIM_LOAN      ? &b->borrowed_bytes
                                     : &b->cached_bytes) += bytes;
}

static gkv_status ask(budget *b, budget_claim claim, uint64_t bytes, fault *err)
{
    return (b && b->judge ? b->judge : budget_decide)(b, claim, bytes, err);
}

gkv_status budget_reserve(budget *b, uint64_t bytes, fault *err)
{
    return bytes > 0 ? ask(b, CLAIM_RESERVATION, bytes, err) : GKV_OK;
}

void budget_release(budget *b, uint64_t bytes)
{
    for (; b; b = b->parent)
        b->used_bytes -= bytes;
}

void budget_force(budget *b, uint64_t bytes)
{
    budget_grant(b, CLAIM_RESERVATION, bytes);
}

gkv_status budget_borrow(budget *b, uint64_t bytes, fault *err)
{
    return ask(b, CLAIM_LOAN, bytes, err);
}

void budget_repay(budget *b, uint64_t bytes)
{
    for (; b; b = b->parent)
        b->borrowed_bytes -= bytes;
}

bool budget_is_overdrawn(budget *b)
{
    fault ignored;
    return budget_borrow(b, 0, &ignored) != GKV_OK;
}

bool budget_cache(budget *b, uint64_t bytes)
{
    fault ignored;
    return ask(b, CLAIM_CACHE, bytes, &ignored) == GKV_OK;
}

void budget_uncache(budget *b, uint64_t bytes)
{
    for (; b; b = b->parent)
        b->cached_bytes -= bytes;
}

bool budget_is_crowded(budget *b)
{
    return !budget_cache(b, 0);
}
