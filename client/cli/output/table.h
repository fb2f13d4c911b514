/* Text in aligned columns. Cells are escaped, so that names cannot steer the terminal. */
#pragma once

#include "client/cli/output/terminal.h"

#define TABLE_MAX_COLUMNS 12

typedef struct table {
    const char *const *headings; /* ends with NULL; a '>' before one aligns its column right */
    size_t columns;
    struct cell *cells;
    size_t count, capacity;
} table;

table table_start(const char *const *headings);

/* Fills the next cell, row by row. */
void table_add(table *t, const char *format, ...) PRINTF_LIKE(2, 3);
void table_tone(table *t, tone colour); /* of the last cell */

/* Prints and frees the table. One with no rows prints nothing. */
void table_finish(table *t, FILE *out, int indent);

/* Chooses `most` rows of a longer list, which keep their order. The notable are left out last. */
typedef struct row_limit {
    size_t room, room_for_others;
} row_limit;

row_limit row_limit_start(size_t most, size_t notable);
bool row_limit_admits(row_limit *limit, bool is_notable);

/* Says "and 3 more ranks", if `count` is 3 above `most`. */
void say_left_out(FILE *out, int indent, size_t count, size_t most, const char *noun);
