/* One array of a part, such as its values or an optimizer's state, as counted pages.
 *
 * A reply or a checkpoint takes references to pages, and a writer copies a page that someone else
 * still refers to. So a slow reader costs memory for a while, and never time. */
#pragma once

#include "base/buffer.h"
#include "math/optimizer.h"
#include "wire/frame.h"

/* These numbers are those of gkv_array, and go into checkpoints. */
typedef enum plane_id {
    PLANE_VALUE,    /* exactly what every reader gets, even through a lossy pull_codec */
    PLANE_MASTER,   /* the optimizer's own weights, where the value is coarser */
    PLANE_RESIDUAL, /* what the pull_codec has yet to send, where there is no master to tell */
    PLANE_STATE,
    PLANE_COUNT = PLANE_STATE + OPTIMIZER_MAX_STATES,
} plane_id;

static inline gkv_dtype plane_dtype(plane_id id, gkv_dtype of_key)
{
    return id == PLANE_VALUE ? of_key : dtypes[of_key].accumulator;
}

typedef struct plane {
    buffer **pages; /* NULL until one is needed; a page is NULL until it is */
    uint64_t len;
    gkv_dtype dtype;
} plane;

/* Even an empty plane has a page, so that no code has a special case for it. */
static inline size_t plane_page_count(const plane *p)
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

static inline buffer *plane_page(const plane *p, uint64_t at)
{
    return p->pages ? p->pages[at / PAGE_ELEMS] : NULL;
}

/* These two are for elements of one page, which must be there. */
static inline void *plane_at(const plane *p, uint64_t at)
{
    return p->pages[at / PAGE_ELEMS]->data + at % PAGE_ELEMS * dtype_size(p->dtype);
}

static inline slice plane_slice(const plane *p, uint64_t at, size_t len)
{
    size_t size = dtype_size(p->dtype);
    return slice_of(p->pages[at / PAGE_ELEMS], at % PAGE_ELEMS * size, len * size);
}

/* Those that return a bool fail only for want of memory. */

/* Makes the page of `at` refer to `page`, or to nothing. */
bool plane_put(plane *p, pool *from, uint64_t at, buffer *page);

/* Makes sure that the page is there. A new one holds anything. */
bool plane_provide(plane *p, pool *from, uint64_t at);

/* Makes sure that nobody else refers to the page, which must be there. */
bool plane_unshare(plane *p, pool *from, uint64_t at);

/* Stores values of the plane's type, all in one page, which nobody else may refer to. If they are a
 * whole page that is the caller's alone, they are kept without a copy. */
bool plane_store(plane *p, pool *from, uint64_t at, size_t len, slice values);

/* Makes an empty plane refer to the pages of another. */
bool plane_share(plane *p, pool *from, const plane *original);

/* Gives an empty plane the pages of one that is left empty, and the pool those pages. */
void plane_move(plane *p, pool *to, plane *original);

bool plane_is_whole(const plane *p);

void plane_clear(plane *p);
