/* Ids with their rows, as a reader collects them from pages. */
#pragma once

#include "base/bytes.h"

/* It starts zeroed, but for `row_bytes`, which is 0 for ids alone. */
typedef struct row_list {
    size_t row_bytes;
    writer ids, rows;
} row_list;

void row_list_clear(row_list *l); /* frees its memory, and leaves it empty */

static inline size_t row_list_count(const row_list *l)
{
    return l->ids.len / sizeof(uint64_t);
}

static inline uint64_t *row_list_ids(const row_list *l)
{
    return (uint64_t *)l->ids.data;
}

/* These two are false when out of memory. Of a repeated id, the second keeps the last row. */
bool row_list_add(row_list *l, const void *ids, const void *rows, size_t count);
bool row_list_sort(row_list *l);

/* Takes the other's ids out of a list of ids alone. Both must be sorted. */
void row_list_subtract(row_list *l, const row_list *other);
