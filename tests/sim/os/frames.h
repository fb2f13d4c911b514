/* Shows the frames in a stream of bytes. */
#pragma once

#include "wire/frame.h"

typedef struct frame_tracer {
    bool on;
    uint8_t header[FRAME_HEADER_BYTES];
    size_t header_bytes, payload_left;
} frame_tracer;

/* Takes the next bytes that are sent to `whom`. */
void trace_frames(frame_tracer *t, const char *whom, const uint8_t *data, size_t len);
