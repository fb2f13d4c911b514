/* One array of a part, such as its values or an optimizer's state, as counted pages.
 *
 * A reply or a checkpoint takes references to pages, and a writer copies a page that someone else
 * still refers to. So a slow reader costs memory for a while, and never time. */
#pragma once

#include "base/buffer.h"
#include "math/optimizer.h"
#include "wire/frame.h"

#define ARRAY_COUNT (GKV_ARRAY_STATE_0 + OPTIMIZER_MAX_STATES)

static inline gkv_dtype array_dtype(gkv_array id, gkv_dtype of_key)
{
    return id == GKV_ARRAY_VALUE ? of_key : dtypes[of_key].accumulator;
}

typedef struct array {
    buffer **pages; /* NULL until one is needed; a page is NULL until it is */
    uint64_t len;
    gkv_dtype dtype;
} array;

/* Even an empty array has a page, so that no code has a special case for it. */
static inline size_t array_page_count(const array *p)
{
    return max_u64(1, ceil_div(p->len, PAGE_ELEMS));
}

static inline uint64_t page_start(uint64_t at)
{
    return at - at % PAGE_ELEMS;
}

/* Where the page that holds element `at` ends. */
static inline uint64_t page_end(uint64_t at, uint64_t len)
{
    return min_u64(page_start(at) + PAGE_ELEMS, len);
}

static inline buffer *array_page(const array *p, uint64_t at)
{
    return p->pages ? p->pages[at / PAGE_ELEMS] : NULL;
}

/* These two are for elements of one page, which must be there. */
static inline void *array_at(const array *p, uint64_t at)
{
    return p->pages[at / PAGE_ELEMS]->data + at % PAGE_ELEMS * dtype_size(p->dtype);
}

static inline slice array_slice(const array *p, uint64_t at, size_t len)
{
    size_t size = dtype_size(p->dtype);
    return slice_of(p->pages[at / PAGE_ELEMS], at % PAGE_ELEMS * size, len * size);
}

/* Those that return a bool fail only for want of memory. */

/* Makes the page of `at` refer to `page`, or to nothing. */
bool array_put(array *p, pool *from, uint64_t at, buffer *page);

/* Makes sure that the page is there. A new one holds anything. */
bool array_provide(array *p, pool *from, uint64_t at);

/* Makes sure that nobody else refers to the page, which must be there. */
bool array_unshare(array *p, pool *from, uint64_t at);

/* Stores values of the array's type, all in one page, which nobody else may refer to. If they are a
 * whole page that is the caller's alone, they are kept without a copy. */
bool array_store(array *p, pool *from, uint64_t at, size_t len, slice values);

/* Makes an empty array refer to the pages of another. */
bool array_share(array *p, pool *from, const array *original);

/* Makes its pages another pool's. */
void array_move(array *p, pool *to);

/* The memory that a whole one takes. */
uint64_t array_cost(uint64_t len, gkv_dtype dtype);

bool array_is_whole(const array *p);

void array_clear(array *p);
