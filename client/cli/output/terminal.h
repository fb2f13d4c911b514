/* Talking to a person: what the terminal can do, notices, and questions. */
#pragma once

#include "base/fault.h"

#include <stdio.h>

#define CLEAR_TO_LINE_END "\033[K"

bool terminal_is_capable(FILE *stream); /* a terminal that moves its cursor */

typedef struct dimensions {
    size_t columns, rows;
} dimensions;

dimensions terminal_size(FILE *stream); /* 80 by 24 if it is unknown */

/* The columns that UTF-8 takes on screen. */
size_t terminal_width(const char *text);

/* Each of these escapes its text, so that names cannot steer the terminal. */

typedef enum tone { TONE_PLAIN, TONE_HEADING, TONE_GOOD, TONE_WARNING, TONE_BAD } tone;

/* Writes text, in colour if standard output is a terminal and NO_COLOR is not set. */
void put_toned(FILE *out, tone t, const char *text);

/* Writes a line. */
void say(FILE *out, tone t, const char *format, ...) PRINTF_LIKE(3, 4);

/* Writes "gradkv: " and a line to standard error. */
void notice(const char *format, ...) PRINTF_LIKE(1, 2);

/* Before a destructive action, such as "drop job 'x'": passes with `force`, asks on a terminal, and
 * otherwise fails. */
gkv_status confirm(bool force, fault *err, const char *action_format, ...) PRINTF_LIKE(3, 4);
