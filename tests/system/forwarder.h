/* A TCP port forwarder in a child process. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The start of what the first client sent. Make it with scratch_shared(). */
typedef struct recording {
    size_t len;
    uint8_t bytes[1 << 16];
} recording;

/* Returns the loopback port that leads to `target_port`. `record` may be NULL. */
int forwarder_start(int target_port, recording *record);
