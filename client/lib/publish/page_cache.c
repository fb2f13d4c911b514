#include "client/lib/publish/page_cache.h"

#include <stdlib.h>

static void evict(page_cache *c, held_page *page)
{
    map_remove(&c->pages, page->id);
    free(page);
}

held_page *page_cache_obtain(page_cache *c, uint64_t id, page_shape s)
{
    held_page *page = map_get(&c->pages, id);
    if (page && (page->shape.bytes != s.bytes || page->shape.width != s.width)) {
        evict(c, page);
        page = NULL;
    }
    if (!page) {
        page = malloc(sizeof *page + s.bytes);
        if (!page || !map_put(&c->pages, id, page)) {
            free(page);
            return NULL;
        }
        *page = (held_page){id, 0, s};
    }
    page->era = c->era;
    return page;
}

/* A removal moves later cells up, so the same cell is looked at again. */
void page_cache_sweep(page_cache *c)
{
    for (size_t cell = 0; cell < c->pages.capacity; cell++)
        for (held_page *page; (page = c->pages.cells[cell].value) && page->era != c->era;)
            evict(c, page);
}

void page_cache_fini(page_cache *c)
{
    MAP_EACH (held_page, page, &c->pages)
        free(page);
    map_fini(&c->pages);
}
