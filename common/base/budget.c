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

gkv_status budget_reserve(budget *b, uint64_t bytes, fault *err)
{
    for (budget *level = b; level && bytes > 0; level = level->parent) {
        if (take(level, bytes))
            continue;
        for (budget *taken = b; taken != level; taken = taken->parent)
            taken->used_bytes -= bytes;
        return refuse(level, bytes, level->used_bytes, err);
    }
    return GKV_OK;
}

void budget_release(budget *b, uint64_t bytes)
{
    for (; b; b = b->parent)
        b->used_bytes -= bytes;
}

void budget_force(budget *b, uint64_t bytes)
{
    for (; b; b = b->parent)
        b->used_bytes += bytes;
}

gkv_status budget_borrow(budget *b, uint64_t bytes, fault *err)
{
    for (const budget *level = b; level; level = level->parent) {
        uint64_t taken = level->used_bytes + level->borrowed_bytes;
        if (taken > level->limit_bytes || bytes > level->limit_bytes - taken)
            return refuse(level, bytes, taken, err);
    }
    for (; b; b = b->parent)
        b->borrowed_bytes += bytes;
    return GKV_OK;
}

void budget_repay(budget *b, uint64_t bytes)
{
    for (; b; b = b->parent)
        b->borrowed_bytes -= bytes;
}

bool budget_is_overdrawn(const budget *b)
{
    for (; b; b = b->parent)
        if (b->used_bytes + b->borrowed_bytes > b->limit_bytes)
            return true;
    return false;
}

static bool has_free(const budget *b, uint64_t bytes)
{
    for (; b; b = b->parent)
        if (b->used_bytes + b->borrowed_bytes + b->cached_bytes + bytes > b->limit_bytes)
            return false;
    return true;
}

bool budget_cache(budget *b, uint64_t bytes)
{
    if (!has_free(b, bytes))
        return false;
    for (; b; b = b->parent)
        b->cached_bytes += bytes;
    return true;
}

void budget_uncache(budget *b, uint64_t bytes)
{
    for (; b; b = b->parent)
        b->cached_bytes -= bytes;
}

bool budget_is_crowded(const budget *b)
{
    return !has_free(b, 0);
}
