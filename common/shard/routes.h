/* Which frame goes to which handler, who may send it, and what a failure costs. */
#pragma once

#include "shard/job.h"

/* Fails only if the frame breaks the protocol, which costs its connection. */
gkv_status route_frame(peer *from, const frame *f, slice *payload, fault *err);
