/* The CLI, unlike the library, may exit when memory runs out: must(strdup(name)). Sizes that come
 * from a file are checked against a limit first. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

static inline void *must(void *allocated)
{
    if (!allocated) {
        fputs("gradkv: out of memory\n", stderr);
        exit(EXIT_FAILURE);
    }
    return allocated;
}

/* A zeroed array, which may be empty. */
#define NEW(type, count) ((type *)must(calloc((count) + 1, sizeof(type))))
