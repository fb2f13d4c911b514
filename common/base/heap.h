/* A priority queue: the highest priority first, and among equals the oldest. Zeroed, it is empty.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct heap_entry {
    int64_t priority;
    uint64_t order;
    void *item;
} heap_entry;

typedef struct heap {
    heap_entry *entries;
    size_t count, capacity; /* both from `entries` on */
    uint64_t next_order;

    /* Items mostly come in their order. Until one does not, a pop only steps past the first. */
    bool shuffled;
    size_t passed; /* entries of its memory that lie before `entries` */
} heap;

void heap_fini(heap *h);
bool heap_push(heap *h, int64_t priority, void *item); /* false when out of memory */
void *heap_pop(heap *h);                               /* NULL when empty */

static inline void *heap_top(const heap *h)
{
    return h->count ? h->entries[0].item : NULL;
}
