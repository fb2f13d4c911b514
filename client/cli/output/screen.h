/* A full-screen display that leaves the terminal as it was, also when a signal ends or stops the
 * process. There is one at a time. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct screen {
    FILE *frame;
    char *text;
    size_t len;
    bool reads_keys;
} screen;

void screen_init(screen *s);
void screen_fini(screen *s);

/* Write a frame to the stream that this returns, then show it. What does not fit is cut. */
FILE *screen_begin(screen *s);
void screen_show(screen *s);

/* Returns early after a key or a change of size; false if the key was q. */
bool screen_wait(screen *s, uint64_t timeout_us);
