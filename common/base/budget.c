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

gkv_status budget_reserve(budget *b, uint64_t bytes, fault *err)
{
    for (budget *level = b; level; level = level->parent) {
        if (take(level, bytes))
            continue;
        for (budget *taken = b; taken != level; taken = taken->parent)
            taken->used_bytes -= bytes;
        return fault_set(err, GKV_E_MEMORY, "needs %s of memory, but %s is %s and %s is in use",
                         text_size(bytes).text, level->label, text_size(level->limit_bytes).text,
                         text_size(level->used_bytes).text);
    }
    return GKV_OK;
}

void budget_release(budget *b, uint64_t bytes)
{
    for (; b; b = b->parent)
        b->used_bytes -= bytes;
}
