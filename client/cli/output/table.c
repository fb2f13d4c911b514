#include "client/cli/output/table.h"

#include "base/text.h"
#include "client/cli/output/spell.h"
#include "client/cli/support/must.h"

#include <assert.h>
#include <stdarg.h>
#include <string.h>

#define GAP_COLUMNS 2
#define WIDEST_COLUMN 72 /* one longer cell pushes its own row aside, and not all rows */

struct cell {
    char *text;
    tone colour;
};

static bool aligns_right(const table *t, size_t column)
{
    return *t->headings[column] == '>';
}

table table_start(const char *const *headings)
{
    table t = {.headings = headings};
    for (; headings[t.columns]; t.columns++) {
        table_add(&t, "%s", headings[t.columns] + aligns_right(&t, t.columns));
        table_tone(&t, TONE_HEADING);
    }
    assert(t.columns > 0 && t.columns <= TABLE_MAX_COLUMNS);
    return t;
}

void table_add(table *t, const char *format, ...)
{
    char raw[2 * GKV_MAX_KEY_BYTES], safe[4 * sizeof raw];
    va_list args;
    va_start(args, format);
    vsnprintf(raw, sizeof raw, format, args);
    va_end(args);
    text_escape(safe, sizeof safe, raw);
    if (t->count == t->capacity) {
        t->capacity = 2 * t->capacity + TABLE_MAX_COLUMNS;
        t->cells = must(reallocarray(t->cells, t->capacity, sizeof *t->cells));
    }
    t->cells[t->count++] = (struct cell){must(strdup(safe))};
}

void table_tone(table *t, tone colour)
{
    t->cells[t->count - 1].colour = colour;
}

static void print_row(const table *t, const struct cell *row, const size_t *widths, FILE *out,
                      size_t spaces)
{
    for (size_t column = 0; column < t->columns; column++) {
        size_t slack = widths[column] - min_u64(terminal_width(row[column].text), widths[column]);
        size_t before = aligns_right(t, column) ? slack : 0;
        spaces += before;
        if (*row[column].text) {
            fprintf(out, "%*s", (int)spaces, "");
            put_toned(out, row[column].colour, row[column].text);
            spaces = 0;
        }
        spaces += slack - before + GAP_COLUMNS;
    }
    fputc('\n', out);
}

void table_finish(table *t, FILE *out, int indent)
{
    size_t widths[TABLE_MAX_COLUMNS] = {0};
    for (size_t i = 0; i < t->count; i++) {
        size_t width = terminal_width(t->cells[i].text), *widest = &widths[i % t->columns];
        *widest = max_u64(*widest, min_u64(width, WIDEST_COLUMN));
    }
    for (size_t i = 0; t->count > t->columns && i < t->count; i += t->columns)
        print_row(t, &t->cells[i], widths, out, (size_t)indent);
    for (size_t i = 0; i < t->count; i++)
        free(t->cells[i].text);
    free(t->cells);
}

row_limit row_limit_start(size_t most, size_t notable)
{
    return (row_limit){most, most - min_u64(most, notable)};
}

bool row_limit_admits(row_limit *limit, bool is_notable)
{
    if (limit->room == 0 || (!is_notable && limit->room_for_others == 0))
        return false;
    limit->room--;
    limit->room_for_others -= !is_notable;
    return true;
}

void say_left_out(FILE *out, int indent, size_t count, size_t most, const char *noun)
{
    if (count > most)
        say(out, TONE_PLAIN, "%*sand %s", indent, "", spell_count(count - most, noun).text);
}
