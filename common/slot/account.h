/* What one user of a memory limit has reserved on one thread. */
#pragma once

#include "base/budget.h"

typedef struct account {
    budget *budget; /* NULL if there is no limit */
    uint64_t bytes;
} account;

gkv_status account_reserve(account *a, uint64_t bytes, fault *err);
void account_release(account *a, uint64_t bytes);

/* Makes the reservation `*bytes` as large as `needed`, or leaves it. */
gkv_status account_resize(account *a, uint64_t *bytes, uint64_t needed, fault *err);
