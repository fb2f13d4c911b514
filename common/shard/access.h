/* Sets and pulls. Both take effect on a whole part at one instant, between its rounds. */
#pragma once

#include "shard/waiter.h"

gkv_status handle_set(message *m, fault *err);
gkv_status handle_pull(message *m, fault *err);

gkv_status pull_begin(peer *from, part *p, const frame *asked, const pull_request *request,
                      fault *err);

/* What every frame of a pull's answer says. */
frame pull_header(const waiter *w);

/* Serves the sets and pulls that no longer have to wait. */
void access_settle(part *p);

void pulls_expire(job *j);
