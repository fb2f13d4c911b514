#include "slot/account.h"

gkv_status account_reserve(account *a, uint64_t bytes, fault *err)
{
    TRY(budget_reserve(a->budget, bytes, err));
    a->bytes += bytes;
    return GKV_OK;
}

void account_release(account *a, uint64_t bytes)
{
    budget_release(a->budget, bytes);
    a->bytes -= bytes;
}

gkv_status account_resize(account *a, uint64_t *bytes, uint64_t needed, fault *err)
{
    if (needed > *bytes)
        TRY(account_reserve(a, needed - *bytes, err));
    else if (needed < *bytes)
        account_release(a, *bytes - needed);
    *bytes = needed;
    return GKV_OK;
}
