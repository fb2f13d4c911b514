/* Which frame goes to which handler, who may send it, and what a failure costs. */
#pragma once

#include "shard/job.h"

/* Fails only if the frame breaks the protocol, which costs its connection. */
gkv_status route_frame(peer *from, const frame *f, slice *payload, fault *err);

typedef enum effect {
    LEAVES_DATA,
    ALTERS,
    STANDS_ASIDE, /* it needs no keys, and may pass frames that wait for the disk */
} effect;

effect route_effect(const frame *f);
