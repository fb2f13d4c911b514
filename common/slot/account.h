/* What a job, or an observer of it, has of the memory limit on one thread.
 *
 * What is stored is reserved, or refused. What is needed for a while, such as a collective or a
 * frame of rows, is working memory. Its first ALLOWANCE_BYTES stand outside the limit, as a
 * connection's buffers do, and a job keeps the most that its run has needed. So a neighbour that
 * fills the daemon cannot take away what a job needs to go on. An observer only borrows, and so
 * takes nothing. */
#pragma once

#include "base/budget.h"

#define ALLOWANCE_BYTES (8 * MIB)

typedef struct account {
    budget *budget; /* NULL if there is no limit */
    bool borrows;
    bool forced; /* nothing is refused: room has been found for it by a rougher count */
    uint64_t stored_bytes, working_bytes;
    uint64_t kept_bytes; /* that the budget has given for working */
} account;

typedef enum memory_use { MEMORY_STORED, MEMORY_WORKING } memory_use;

gkv_status account_reserve(account *a, memory_use use, uint64_t bytes, fault *err);
void account_release(account *a, memory_use use, uint64_t bytes);

/* Makes the reservation `*bytes` as large as `needed`, or leaves it. */
gkv_status account_resize(account *a, memory_use use, uint64_t *bytes, uint64_t needed, fault *err);

/* Gives back the working memory that is not in use. */
void account_trim(account *a);
