/* Counted buffers from a pool, so that once warm the data path neither allocates nor touches fresh
 * pages. A pool and its buffers belong to one thread at a time. */
#pragma once

#include "base/prefetch.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct pool pool;

typedef struct buffer {
    uint8_t *data;
    size_t refs;
    pool *pool;                         /* NULL if it stands for someone else's memory */
    void (*returned)(struct buffer *b); /* then this is told when the last reference goes */
    struct buffer *next_free;
    size_t capacity;
} buffer;

pool *pool_new(void);
void pool_free(pool *p); /* after all of its buffers have come back */

/* At least `bytes`, aligned to a cache line, with one reference. NULL when out of memory. */
buffer *pool_take(pool *p, size_t bytes);

/* The same as calloc() and free(), for objects that come and go with each round. */
void *pool_alloc(pool *p, size_t bytes);
void pool_release(void *object);

/* An object's first bytes, and what releasing it will need. Accepts NULL. */
static inline void pool_prefetch(const void *object, size_t bytes)
{
    if (object)
        prefetch((const uint8_t *)object - CACHE_LINE_BYTES, CACHE_LINE_BYTES + bytes);
}

/* Makes a buffer or object of another pool, which is in use, one of this pool's. */
void pool_adopt(pool *p, buffer *b);
void pool_adopt_object(pool *p, void *object);

/* What a buffer of that size takes from the allocator. */
uint64_t pool_cost(size_t bytes);

/* Frees the buffers that nobody has needed since the last trim. */
void pool_trim(pool *p);

/* Frees unused buffers until the pool is no larger than that. True if it stopped early. Neither of
 * these frees so much at once that it takes long. */
bool pool_shrink(pool *p, uint64_t bytes);

/* Gives all its unused buffers to another. */
void pool_donate(pool *p, pool *to);

uint64_t pool_bytes(const pool *p); /* in use or not */

static inline buffer *buffer_ref(buffer *b)
{
    if (b)
        b->refs++;
    return b;
}

void buffer_unref(buffer *b); /* accepts NULL */

/* Bytes, and the buffer that keeps them. With no owner they last only for the present call. A
 * function that is given a slice borrows it, unless it says that it takes it. */
typedef struct slice {
    buffer *owner;
    uint8_t *data;
    size_t len;
} slice;

/* A new reference to part of a buffer. */
static inline slice slice_of(buffer *b, size_t offset, size_t len)
{
    return (slice){buffer_ref(b), b->data + offset, len};
}

static inline slice slice_ref(slice s)
{
    buffer_ref(s.owner);
    return s;
}

static inline void slice_drop(slice *s)
{
    buffer *owner = s->owner;
    *s = (slice){0};
    buffer_unref(owner);
}

/* Whether it is the only reference to a pooled buffer, from its start: it may then be written. */
static inline bool slice_is_exclusive(slice s)
{
    return s.owner && s.owner->pool && s.owner->refs == 1 && s.data == s.owner->data;
}

/* These return false when out of memory. */
bool slice_new(pool *p, size_t len, slice *out);
bool slice_copy(pool *p, const void *data, size_t len, slice *out);
