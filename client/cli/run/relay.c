#include "client/cli/run/relay.h"

#include "base/util.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#define MAX_LINE_BYTES (16 * MIB) /* a longer one is broken */
#define ALARMED_WAIT_MS 500
#define MAX_CLOSING_READS 64

static int alarm_source = -1;
static bool abandoned[STDERR_FILENO + 1];

void console_set_alarm(int alarm_fd)
{
    alarm_source = alarm_fd;
}

void console_write(int console, const void *data, size_t len)
{
    for (const char *at = data; len > 0 && !abandoned[console];) {
        struct pollfd fds[] = {{console, POLLOUT}, {alarm_source, POLLIN}};
        poll(fds, 2, -1);
        /* A pipe that polls as writable takes PIPE_BUF bytes without blocking. */
        bool ready = fds[0].revents || poll(fds, 1, ALARMED_WAIT_MS) > 0;
        ssize_t written = ready ? write(console, at, min_u64(len, PIPE_BUF)) : 0;
        if (written > 0) {
            at += written;
            len -= (size_t)written;
        } else if (!ready || errno != EAGAIN) {
            abandoned[console] = true;
        }
    }
}

/* A carriage return ends a line too, so that progress bars show. */
static void show_lines(relay *r, const char *data, size_t len)
{
    writer *w = &r->pending;
    size_t whole = 0;
    for (size_t i = 0; i < len && !w->failed; i++) {
        if (w->len == whole && !(r->after_return && data[i] == '\n'))
            put_bytes(w, r->prefix, strlen(r->prefix));
        put_u8(w, (uint8_t)data[i]);
        r->after_return = data[i] == '\r';
        if (data[i] == '\n' || data[i] == '\r')
            whole = w->len;
    }
    if (w->failed || w->len - whole > MAX_LINE_BYTES)
        whole = w->len;
    if (whole == 0)
        return;
    console_write(r->console, w->data, whole);
    memmove(w->data, w->data + whole, w->len - whole);
    w->len -= whole;
    w->failed = false;
}

static void write_log(relay *r, const char *data, size_t len)
{
    for (ssize_t written; len > 0; data += written, len -= (size_t)written) {
        written = write(r->log, data, len);
        if (written < 0) {
            fprintf(stderr, "gradkv run: cannot write a log, so it goes on here: %s\n",
                    strerror(errno));
            r->log = -1;
            r->console = r->console < 0 ? STDERR_FILENO : r->console;
            return;
        }
    }
}

static void end(relay *r)
{
    if (r->pending.len > 0)
        show_lines(r, "\n", 1);
    writer_fini(&r->pending);
    r->pending = (writer){0};
    close(r->source);
    r->source = -1;
}

bool relay_pump(relay *r)
{
    if (r->source < 0)
        return false;
    char data[64 * KIB];
    ssize_t len = read(r->source, data, sizeof data);
    if (len <= 0) {
        if (len == 0 || errno != EAGAIN)
            end(r);
        return false;
    }
    if (r->log >= 0)
        write_log(r, data, (size_t)len);
    if (r->console >= 0 && r->raw)
        console_write(r->console, data, (size_t)len);
    else if (r->console >= 0)
        show_lines(r, data, (size_t)len);
    return true;
}

void relay_close(relay *r)
{
    for (int i = 0; i < MAX_CLOSING_READS && relay_pump(r); i++) {
    }
    if (r->source >= 0)
        end(r);
}
