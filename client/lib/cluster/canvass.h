/* Running an errand at several daemons at once, so that those that are silent cost one wait. */
#pragma once

#include "client/lib/client.h"

typedef struct canvassed {
    address to;
    welcome answer;
    fault failure; /* GKV_OK if it has answered */
} canvassed;

/* Gives each one try, within the connection's connect_timeout. It must have no hooks. */
void canvass(gkv *kv, const errand *e, canvassed *each, size_t count);

static inline bool is_silent(const canvassed *c)
{
    return is_passing(c->failure.status);
}
