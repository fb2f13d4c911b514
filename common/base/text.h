/* Text for people: UTF-8 checks, escaping, and numbers that ignore the locale. */
#pragma once

#include "base/util.h"

#include <stdbool.h>

bool text_is_utf8(const char *text);

/* Copies `text`, with control characters and invalid bytes as \xNN, so that it is one line that
 * cannot steer a terminal. Cuts at a whole character; 4 * strlen + 1 bytes always suffice. */
void text_escape(char *out, size_t out_bytes, const char *text);

/* Copies or appends, cutting what does not fit. */
void text_copy(char *out, size_t out_bytes, const char *text);
void text_append(char *out, size_t out_bytes, const char *format, ...) PRINTF_LIKE(3, 4);

/* strtod() in the C locale. */
double text_to_real(const char *text, char **end);

/* Returned by value, to be used in place: printf("%s", text_size(bytes).text). */
typedef struct short_text {
    char text[32];
} short_text;

short_text text_real(double value);    /* the fewest digits that read back exactly */
short_text text_size(uint64_t bytes);  /* "512 B", "1.5 MiB" */
short_text text_duration(uint64_t us); /* "250 ms", "1.5 s", "60 s" */

/* The number of insertions, deletions, changes and swaps of neighbours between two short words. */
size_t text_distance(const char *a, const char *b);
