#include "base/heap.h"

#include <stdlib.h>

static bool precedes(const heap_entry *a, const heap_entry *b)
{
    return a->priority != b->priority ? a->priority > b->priority : a->order < b->order;
}

void heap_fini(heap *h)
{
    free(h->entries);
    *h = (heap){0};
}

bool heap_push(heap *h, int64_t priority, void *item)
{
    if (h->count == h->capacity) {
        size_t capacity = h->capacity ? 2 * h->capacity : 16;
        heap_entry *entries = realloc(h->entries, capacity * sizeof *entries);
        if (!entries)
            return false;
        h->entries = entries;
        h->capacity = capacity;
    }
    heap_entry entry = {priority, h->next_order++, item};
    size_t at = h->count++;
    for (; at > 0 && precedes(&entry, &h->entries[(at - 1) / 2]); at = (at - 1) / 2)
        h->entries[at] = h->entries[(at - 1) / 2];
    h->entries[at] = entry;
    return true;
}

void *heap_pop(heap *h)
{
    if (h->count == 0)
        return NULL;
    void *top = h->entries[0].item;
    heap_entry last = h->entries[--h->count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < h->count; at = child) {
        if (child + 1 < h->count && precedes(&h->entries[child + 1], &h->entries[child]))
            child++;
        if (!precedes(&h->entries[child], &last))
            break;
        h->entries[at] = h->entries[child];
    }
    h->entries[at] = last;
    return top;
}
