#include "base/heap.h"

#include <stdlib.h>
#include <string.h>

static bool precedes(const heap_entry *a, const heap_entry *b)
{
    return a->priority != b->priority ? a->priority > b->priority : a->order < b->order;
}

static void move_to_front(heap *h)
{
    if (h->passed == 0)
        return;
    h->entries = memmove(h->entries - h->passed, h->entries, h->count * sizeof *h->entries);
    h->capacity += h->passed;
    h->passed = 0;
}

static bool make_room(heap *h)
{
    move_to_front(h);
    if (2 * h->count < h->capacity)
        return true;
    size_t capacity = h->capacity ? 2 * h->capacity : 16;
    heap_entry *entries = realloc(h->entries, capacity * sizeof *entries);
    if (entries) {
        h->entries = entries;
        h->capacity = capacity;
    }
    return h->count < h->capacity;
}

void heap_fini(heap *h)
{
    move_to_front(h);
    free(h->entries);
    *h = (heap){0};
}

bool heap_push(heap *h, int64_t priority, void *item)
{
    if (h->count == h->capacity && !make_room(h))
        return false;
    heap_entry entry = {priority, h->next_order++, item};
    size_t at = h->count++;
    h->shuffled = at > 0 && (h->shuffled || precedes(&entry, &h->entries[at - 1]));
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
    if (--h->count == 0)
        return top;
    if (!h->shuffled) {
        h->entries++;
        h->passed++;
        h->capacity--;
        return top;
    }
    heap_entry last = h->entries[h->count];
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
