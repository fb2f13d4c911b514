#include "base/buffer.h"

#include "base/util.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#ifndef __has_feature
#define __has_feature(name) 0
#endif

#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, len) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(data, len) ((void)0)
#endif

/* Sizes step by a cache line up to 1 KiB, then 16 times per doubling, which wastes at most 6%.
 * Buffers above the largest size go straight back to the allocator. */
enum {
    LINE_BYTES = CACHE_LINE_BYTES,
    STEPS = 16,
    DOUBLINGS = 10,
    CLASSES = STEPS * (DOUBLINGS + 1) + 1
};
#define LARGEST_BYTES ((size_t)LINE_BYTES * STEPS << DOUBLINGS)

#define MOST_FREED_BYTES (256 * MIB)

_Static_assert(sizeof(buffer) <= LINE_BYTES, "a buffer's header takes the line before its data");

typedef struct size_class {
    buffer *free; /* the last to be freed, and so the likeliest to be in cache, comes first */
    size_t free_count;
    size_t fewest_free; /* since the last trim */
} size_class;

struct pool {
    size_class classes[CLASSES];
    uint64_t bytes;
};

static size_t class_of(size_t bytes, size_t *capacity)
{
    size_t lines = ceil_div(bytes, LINE_BYTES), doublings = 0;
    if (lines > STEPS)
        doublings = (size_t)(63 - __builtin_clzll((lines - 1) / STEPS));
    size_t steps = (lines + ((size_t)1 << doublings) - 1) >> doublings;
    *capacity = (steps << doublings) * LINE_BYTES;
    return doublings * STEPS + steps;
}

pool *pool_new(void)
{
    return calloc(1, sizeof(pool));
}

static void destroy(buffer *b)
{
    b->pool->bytes -= LINE_BYTES + b->capacity;
    free(b);
}

static buffer *pop(size_class *c)
{
    buffer *b = c->free;
    c->free = b->next_free;
    c->fewest_free = min_u64(c->fewest_free, --c->free_count);
    return b;
}

uint64_t pool_cost(size_t bytes)
{
    size_t capacity;
    class_of(bytes, &capacity);
    return LINE_BYTES + capacity + LINE_BYTES; /* the allocator's own header, and its alignment */
}

void pool_trim(pool *p)
{
    uint64_t least = p->bytes - min_u64(p->bytes, MOST_FREED_BYTES);
    for (size_class *c = p->classes; c < p->classes + CLASSES; c++) {
        for (size_t n = c->fewest_free; n > 0 && p->bytes > least; n--)
            destroy(pop(c));
        c->fewest_free = c->free_count;
    }
}

bool pool_shrink(pool *p, uint64_t bytes)
{
    uint64_t least = max_u64(bytes, p->bytes - min_u64(p->bytes, MOST_FREED_BYTES));
    for (size_t i = CLASSES; i-- > 0;)
        while (p->classes[i].free && p->bytes > least)
            destroy(pop(&p->classes[i]));
    return p->bytes <= least && p->bytes > bytes;
}

void pool_donate(pool *p, pool *to)
{
    for (size_class *c = p->classes; c < p->classes + CLASSES; c++) {
        while (c->free) {
            buffer *b = pop(c);
            pool_adopt(to, b);
            b->refs = 1;
            buffer_unref(b);
        }
    }
}

void pool_free(pool *p)
{
    if (!p)
        return;
    for (size_class *c = p->classes; c < p->classes + CLASSES; c++)
        while (c->free)
            destroy(pop(c));
    assert(p->bytes == 0);
    free(p);
}

uint64_t pool_bytes(const pool *p)
{
    return p->bytes;
}

buffer *pool_take(pool *p, size_t bytes)
{
    size_t capacity, index = class_of(bytes, &capacity);
    buffer *b;
    if (capacity <= LARGEST_BYTES && p->classes[index].free) {
        b = pop(&p->classes[index]);
        prefetch_start(b->next_free, LINE_BYTES + capacity);
        ASAN_UNPOISON_MEMORY_REGION(b->data, capacity);
    } else {
        b = aligned_alloc(LINE_BYTES, LINE_BYTES + capacity);
        if (!b)
            return NULL;
        *b = (buffer){.data = (uint8_t *)b + LINE_BYTES, .pool = p, .capacity = capacity};
        p->bytes += LINE_BYTES + capacity;
    }
    b->refs = 1;
    return b;
}

void buffer_unref(buffer *b)
{
    if (!b || --b->refs > 0)
        return;
    if (!b->pool) {
        b->returned(b);
    } else if (b->capacity > LARGEST_BYTES) {
        destroy(b);
    } else {
        size_class *c = &b->pool->classes[class_of(b->capacity, &b->capacity)];
        ASAN_POISON_MEMORY_REGION(b->data, b->capacity);
        b->next_free = c->free;
        c->free = b;
        c->free_count++;
    }
}

void *pool_alloc(pool *p, size_t bytes)
{
    buffer *b = pool_take(p, bytes);
    return b ? memset(b->data, 0, bytes) : NULL;
}

void pool_release(void *object)
{
    if (object)
        buffer_unref((buffer *)((uint8_t *)object - LINE_BYTES));
}

void pool_adopt(pool *p, buffer *b)
{
    b->pool->bytes -= LINE_BYTES + b->capacity;
    b->pool = p;
    p->bytes += LINE_BYTES + b->capacity;
}

void pool_adopt_object(pool *p, void *object)
{
    pool_adopt(p, (buffer *)((uint8_t *)object - LINE_BYTES));
}

bool slice_new(pool *p, size_t len, slice *out)
{
    buffer *b = pool_take(p, len);
    *out = b ? (slice){b, b->data, len} : (slice){0};
    return b != NULL;
}

bool slice_copy(pool *p, const void *data, size_t len, slice *out)
{
    if (len == 0) {
        *out = (slice){0};
        return true;
    }
    if (!slice_new(p, len, out))
        return false;
    memcpy(out->data, data, len);
    return true;
}
