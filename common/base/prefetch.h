/* With many small keys or rows, most of the time is spent waiting for memory, one pointer after
 * another. Taking one step along the pointers of a whole group lets those waits overlap. */
#pragma once

#include "base/util.h"

#define CACHE_LINE_BYTES 64
#define PREFETCH_GROUP 16

/* Reads nothing, so any address will do. */
static inline void prefetch(const void *data, size_t bytes)
{
    uintptr_t at = (uintptr_t)data, end = at + bytes;
    for (at -= at % CACHE_LINE_BYTES; data && at < end; at += CACHE_LINE_BYTES)
        __builtin_prefetch((const void *)at);
}

/* For what will be read in order: the processor finds the rest by itself. */
static inline void prefetch_start(const void *data, uint64_t bytes)
{
    prefetch(data, min_u64(bytes, KIB));
}
