/* The CLI, unlike the library, may exit when memory runs out: must(strdup(name)). Sizes that come
 * from a file are checked against a limit first. */
#pragma once

#include "base/util.h"

#include <stdarg.h>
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

/* The caller frees the text. */
PRINTF_LIKE(1, 2) static inline char *must_print(const char *format, ...)
{
    char *text;
    va_list args;
    va_start(args, format);
    int len = vasprintf(&text, format, args);
    va_end(args);
    return must(len < 0 ? NULL : text);
}

/* A zeroed array, which may be empty. */
#define NEW(type, count) ((type *)must(calloc((count) + 1, sizeof(type))))
