/* Values on their way over one link: those of an operation's piece, or of a relay's sum. */
#pragma once

#include "base/buffer.h"
#include "wire/frame.h"

typedef struct flow flow;

typedef enum flow_state {
    FLOW_GOING,
    FLOW_YIELDS, /* to the others of its priority, for a frame each */
    FLOW_DRY,    /* until it is queued again */
    FLOW_OVER,
} flow_state;

typedef struct flow_ops {
    /* Gives its next frame, and says what it is then.  */
    flow_state (*next)(flow *l, frame *f, slice *payload);
    void (*sent)(flow *l); /* after it is over; may free it */
    /* Whether it is far ahead of its results, once those show that all ranks have begun. */
    bool (*runs_ahead)(const flow *l);

    /* For a RETURN: where its payload may be read to, if anywhere; and takes it in. */
    slice (*destination)(flow *l, const frame *f);
    gkv_status (*take)(flow *l, const frame *f, slice payload, fault *err);
} flow_ops;

struct flow {
    const flow_ops *ops;
    struct worker_link *link;
    uint32_t leg; /* its number, if it goes to or comes from a relay */
    float pace;   /* its share of the window, so that the unequal parts of a tensor end together */
    bool begun;
};
