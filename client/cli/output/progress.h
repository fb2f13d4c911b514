/* A progress bar on standard error, if that is a terminal and there is 1 MiB or more to do.
 * One thread at a time. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct progress {
    const char *label;
    uint64_t done_bytes, total_bytes;
    uint64_t started_us, drawn_us; /* drawn_us is 0 until it first shows */
    bool visible;
} progress;

progress progress_start(const char *label, uint64_t total_bytes);
void progress_add(progress *bar, uint64_t bytes); /* accepts NULL */
void progress_end(progress *bar);                 /* wipes it */
