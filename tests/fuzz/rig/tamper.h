/* Spoiling one frame, as a faulty peer would have sent it. */
#pragma once

#include "tests/fuzz/rig/script.h"
#include "wire/frame.h"

/* A frame as bytes. The payload is a block of just its size, which the holder frees. */
typedef struct packet {
    uint8_t header[FRAME_HEADER_BYTES];
    uint8_t *payload;
    size_t len;
} packet;

packet packet_of(const frame *f, const void *payload, size_t len);
packet packet_copy(const packet *p);

/* In the step, `with` picks a field or a width, and `flags` a place in the payload. */
typedef enum tampering {
    TAMPER_SET_FIELD,
    TAMPER_ADD_TO_FIELD,
    TAMPER_TOGGLE_FLAG,
    TAMPER_AIM_AT_KEY,
    TAMPER_SET_BYTES,
    TAMPER_ADD_TO_BYTES,
    TAMPER_RESIZE,
    TAMPER_RECOUNT, /* the elements, with a payload to match */

    /* These are for whoever carries the frames. */
    TAMPER_DROP,
    TAMPER_REPEAT,
    TAMPER_DELAY,  /* until the next replay */
    TAMPER_REPLAY, /* the last frame that was repeated or delayed, ahead of this one */
    TAMPERING_COUNT,
} tampering;

void tamper(packet *p, const step *how);
