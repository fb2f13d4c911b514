#include "shard/plane.h"

static size_t page_bytes(const plane *p, uint64_t at)
{
    return (page_end(at, p->len) - page_start(at)) * dtype_size(p->dtype);
}

bool plane_put(plane *p, pool *from, uint64_t at, buffer *page)
{
    if (!p->pages)
        p->pages = pool_alloc(from, plane_page_count(p) * sizeof(buffer *));
    if (!p->pages)
        return false;
    buffer *old = p->pages[at / PAGE_ELEMS];
    p->pages[at / PAGE_ELEMS] = buffer_ref(page);
    buffer_unref(old);
    return true;
}

static bool renew(plane *p, pool *from, uint64_t at)
{
    buffer *old = plane_page(p, at), *page = pool_take(from, page_bytes(p, at));
    if (page && old)
        memcpy(page->data, old->data, page_bytes(p, at));
    bool ok = page && plane_put(p, from, at, page);
    buffer_unref(page);
    return ok;
}

bool plane_provide(plane *p, pool *from, uint64_t at)
{
    return plane_page(p, at) || renew(p, from, at);
}

bool plane_unshare(plane *p, pool *from, uint64_t at)
{
    return plane_page(p, at)->refs == 1 || renew(p, from, at);
}

bool plane_store(plane *p, pool *from, uint64_t at, size_t len, slice values)
{
    if (values.len == page_bytes(p, at) && slice_is_exclusive(values))
        return plane_put(p, from, at, values.owner);
    if (!plane_provide(p, from, at))
        return false;
    if (len > 0)
        memcpy(plane_at(p, at), values.data, values.len);
    return true;
}

bool plane_share(plane *p, pool *from, const plane *original)
{
    *p = (plane){.len = original->len, .dtype = original->dtype};
    for (size_t i = 0; original->pages && i < plane_page_count(p); i++)
        if (!plane_put(p, from, i * PAGE_ELEMS, original->pages[i]))
            return false;
    return true;
}

void plane_move(plane *p, pool *to, plane *original)
{
    p->pages = original->pages;
    original->pages = NULL;
    if (p->pages)
        pool_adopt_object(to, p->pages);
    for (size_t i = 0; p->pages && i < plane_page_count(p); i++)
        if (p->pages[i])
            pool_adopt(to, p->pages[i]);
}

bool plane_is_whole(const plane *p)
{
    for (size_t i = 0; p->pages && i < plane_page_count(p); i++)
        if (!p->pages[i])
            return false;
    return p->pages != NULL;
}

void plane_clear(plane *p)
{
    for (size_t i = 0; p->pages && i < plane_page_count(p); i++)
        buffer_unref(p->pages[i]);
    pool_release(p->pages);
    p->pages = NULL;
}
