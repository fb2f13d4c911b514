/* Passing a child's output on: to its log as it comes, and to ours in whole, prefixed lines. */
#pragma once

#include "base/bytes.h"

typedef struct relay {
    int source;  /* the pipe from the child; -1 once it has ended */
    int log;     /* or -1; borrowed */
    int console; /* standard output or error, or -1 */
    char prefix[24];
    bool raw;          /* it has the console to itself, so need not wait for the end of a line */
    bool after_return; /* the last line ended in a carriage return */
    writer pending;    /* an unfinished line */
} relay;

/* Passes on what the pipe holds, without waiting for more. False if it held nothing. */
bool relay_pump(relay *r);

/* Passes on the rest, and closes the pipe. */
void relay_close(relay *r);

/* Waits for a slow reader, but only briefly once `alarm_fd` is readable: a pager that nobody looks
 * at must not keep processes alive. */
void console_write(int console, const void *data, size_t len);
void console_set_alarm(int alarm_fd);
