/* What a shard answers, and whose answer it is. */
#pragma once

#include "worker/link.h"

/* Where the payload of a frame may be read to, if anywhere. */
slice answer_destination(const worker_link *c, const frame *f);

/* Takes in any frame from a shard. A failure ends the connection. */
gkv_status answer_take(worker_link *c, const frame *f, slice payload, fault *err);
