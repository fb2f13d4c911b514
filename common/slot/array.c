#include "slot/array.h"

static size_t page_bytes(const array *p, uint64_t at)
{
    return (page_end(at, p->len) - page_start(at)) * dtype_size(p->dtype);
}

bool array_put(array *p, pool *from, uint64_t at, buffer *page)
{
    if (!p->pages)
        p->pages = pool_alloc(from, array_page_count(p) * sizeof(buffer *));
    if (!p->pages)
        return false;
    buffer *old = p->pages[at / PAGE_ELEMS];
    p->pages[at / PAGE_ELEMS] = buffer_ref(page);
    buffer_unref(old);
    return true;
}

static bool renew(array *p, pool *from, uint64_t at)
{
    buffer *old = array_page(p, at), *page = pool_take(from, page_bytes(p, at));
    if (page && old)
        memcpy(page->data, old->data, page_bytes(p, at));
    bool ok = page && array_put(p, from, at, page);
    buffer_unref(page);
    return ok;
}

bool array_provide(array *p, pool *from, uint64_t at)
{
    return array_page(p, at) || renew(p, from, at);
}

bool array_unshare(array *p, pool *from, uint64_t at)
{
    return array_page(p, at)->refs == 1 || renew(p, from, at);
}

bool array_store(array *p, pool *from, uint64_t at, size_t len, slice values)
{
    if (values.len == page_bytes(p, at) && slice_is_exclusive(values))
        return array_put(p, from, at, values.owner);
    if (!array_provide(p, from, at))
        return false;
    if (len > 0)
        memcpy(array_at(p, at), values.data, values.len);
    return true;
}

bool array_share(array *p, pool *from, const array *original)
{
    *p = (array){.len = original->len, .dtype = original->dtype};
    for (size_t i = 0; original->pages && i < array_page_count(p); i++)
        if (!array_put(p, from, i * PAGE_ELEMS, original->pages[i]))
            return false;
    return true;
}

void array_move(array *p, pool *to)
{
    if (p->pages)
        pool_adopt_object(to, p->pages);
    for (size_t i = 0; p->pages && i < array_page_count(p); i++)
        if (p->pages[i])
            pool_adopt(to, p->pages[i]);
}

uint64_t array_cost(uint64_t len, gkv_dtype dtype)
{
    size_t size = dtype_size(dtype);
    return len / PAGE_ELEMS * pool_cost(PAGE_ELEMS * size) + pool_cost(len % PAGE_ELEMS * size) +
           pool_cost((len / PAGE_ELEMS + 1) * sizeof(buffer *));
}

bool array_is_whole(const array *p)
{
    for (size_t i = 0; p->pages && i < array_page_count(p); i++)
        if (!p->pages[i])
            return false;
    return p->pages != NULL;
}

void array_clear(array *p)
{
    for (size_t i = 0; p->pages && i < array_page_count(p); i++)
        buffer_unref(p->pages[i]);
    pool_release(p->pages);
    p->pages = NULL;
}
