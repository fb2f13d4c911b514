#include "client/cli/output/progress.h"

#include "base/clock.h"
#include "base/text.h"
#include "client/cli/output/terminal.h"

#include <stdio.h>

#define REDRAW_US 100000
#define BAR_COLUMNS 24

progress progress_start(const char *label, uint64_t total_bytes)
{
    return (progress){.label = label,
                      .total_bytes = total_bytes,
                      .started_us = clock_now_us(),
                      .visible = total_bytes >= MIB && terminal_is_capable(stderr)};
}

static void draw(const progress *bar)
{
    /* A piece that is delivered again counts twice. */
    uint64_t done = min_u64(bar->done_bytes, bar->total_bytes);
    double share = (double)done / (double)bar->total_bytes;
    double seconds = (double)(clock_now_us() - bar->started_us) / 1e6;
    char line[160] = "";
    text_append(line, sizeof line, "%s [", bar->label);
    for (int i = 0; i < BAR_COLUMNS; i++)
        text_append(line, sizeof line, "%c", i < (int)(share * BAR_COLUMNS) ? '#' : '.');
    text_append(line, sizeof line, "] %3d%% of %s", (int)(share * 100),
                text_size(bar->total_bytes).text);
    if (bar->drawn_us && done > 0)
        text_append(line, sizeof line, ", %s/s, %.0f s left",
                    text_size((uint64_t)((double)done / seconds)).text, seconds / share - seconds);
    fprintf(stderr, "\r%.*s" CLEAR_TO_LINE_END, (int)terminal_size(stderr).columns - 1, line);
}

void progress_add(progress *bar, uint64_t bytes)
{
    if (!bar || !bar->visible)
        return;
    bar->done_bytes += bytes;
    uint64_t now_us = clock_now_us();
    if (!bar->drawn_us || now_us - bar->drawn_us >= REDRAW_US) {
        draw(bar);
        bar->drawn_us = now_us;
    }
}

void progress_end(progress *bar)
{
    if (bar->drawn_us)
        fputs("\r" CLEAR_TO_LINE_END, stderr);
    bar->drawn_us = 0;
}
