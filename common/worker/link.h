/* A worker's end of a connection to a shard: whose frame goes next, and when one has come. */
#pragma once

#include "wire/outbox.h"
#include "worker/flow.h"
#include "worker/state.h"

typedef struct worker_link {
    worker *worker;
    uint32_t index;   /* among the worker's links, of which the shards' come first */
    uint32_t rank;    /* whose relay it leads to, or RANK_ANY */
    uint64_t machine; /* of the other end */
    link_traits traits;
    bool sibling; /* it leads to a rank of this one's group, and to no shard */
    bool parted;  /* one of the two has said goodbye, so it may end */
    bool ended;
    outbox out;   /* messages and results, which go first */
    heap sending; /* flows, whose values become frames as the link takes them */
    size_t begun; /* flows that have, and have not ended */
    pacer *pacer;
    link_window window;
    char label[];
} worker_link;

extern const endpoint_ops link_ops;

/* Lets go of the link to a sibling that needs it no more. */
void link_end(worker_link *c);

/* Queues a flow that has something to send. */
void link_send(flow *l, int64_t priority);

/* Wakes the flow's link, if that may be waiting for it. */
void link_nudge(const flow *l);

/* How many elements the flow's next frame should have, in whole chunks; and how many it may send
 * ahead of their results. */
uint64_t link_frame_elems(const flow *l, gkv_dtype dtype, const codec_params *codec);
uint64_t link_lead_elems(const flow *l, gkv_dtype dtype, const codec_params *codec);
