/* Reading and writing a greeting (wire/hello.h) on a stream. For dial and acceptor. */
#pragma once

#include "net/stream.h"
#include "wire/hello.h"

typedef struct greeting_buffer {
    size_t len;
    uint8_t data[GREETING_MAX_BYTES];
} greeting_buffer;

/* Reads on, but never past the greeting. Returns 0 when it is whole, or as stream_read(). */
int greeting_read(stream *s, greeting_buffer *buffer, fault *err);

/* Sends it at once. It is so short that a socket which cannot take it counts as lost. */
gkv_status greeting_write(stream *s, const writer *w, fault *err);
