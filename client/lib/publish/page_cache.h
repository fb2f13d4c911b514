/* The pages that a publisher or follower keeps from one version to the next. Zeroed, it is empty.
 */
#pragma once

#include "base/map.h"
#include "wire/pages.h"

typedef struct held_page {
    uint64_t id;
    uint64_t digest; /* 0 while its values mean nothing */
    page_shape shape;
    uint64_t era; /* in which it was last wanted */
    uint8_t values[];
} held_page;

typedef struct page_cache {
    map pages;
    uint64_t era;
} page_cache;

/* Finds the page or makes it. NULL when out of memory. */
held_page *page_cache_obtain(page_cache *c, uint64_t id, page_shape s);

static inline bool page_cache_wants(const page_cache *c, uint64_t id)
{
    const held_page *page = map_get(&c->pages, id);
    return page && page->era == c->era;
}

/* Frees the pages that have not been obtained since the era began. */
void page_cache_sweep(page_cache *c);

void page_cache_fini(page_cache *c);
