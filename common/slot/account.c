#include "slot/account.h"

static gkv_status take(account *a, uint64_t bytes, fault *err)
{
    if (a->borrows)
        return budget_borrow(a->budget, bytes, err);
    if (!a->forced)
        return budget_reserve(a->budget, bytes, err);
    budget_force(a->budget, bytes);
    return GKV_OK;
}

static uint64_t beyond_allowance(uint64_t working_bytes)
{
    return working_bytes - min_u64(working_bytes, ALLOWANCE_BYTES);
}

void account_trim(account *a)
{
    uint64_t spare = a->kept_bytes - beyond_allowance(a->working_bytes);
    if (spare > 0)
        (a->borrows ? budget_repay : budget_release)(a->budget, spare);
    a->kept_bytes -= spare;
}

gkv_status account_reserve(account *a, memory_use use, uint64_t bytes, fault *err)
{
    if (use == MEMORY_STORED && !a->borrows) {
        if (take(a, bytes, err) != GKV_OK) {
            account_trim(a);
            TRY(take(a, bytes, err));
        }
        a->stored_bytes += bytes;
        return GKV_OK;
    }
    uint64_t needed = beyond_allowance(a->working_bytes + bytes);
    if (needed > a->kept_bytes) {
        TRY(take(a, needed - a->kept_bytes, err));
        a->kept_bytes = needed;
    }
    a->working_bytes += bytes;
    return GKV_OK;
}

void account_release(account *a, memory_use use, uint64_t bytes)
{
    if (use == MEMORY_STORED && !a->borrows) {
        budget_release(a->budget, bytes);
        a->stored_bytes -= bytes;
        return;
    }
    a->working_bytes -= bytes;
    if (a->borrows)
        account_trim(a);
}

gkv_status account_resize(account *a, memory_use use, uint64_t *bytes, uint64_t needed, fault *err)
{
    if (needed > *bytes)
        TRY(account_reserve(a, use, needed - *bytes, err));
    else if (needed < *bytes)
        account_release(a, use, *bytes - needed);
    *bytes = needed;
    return GKV_OK;
}
