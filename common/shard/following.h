/* The frames that read publications. A peer's first LOOK subscribes it to one, for good. */
#pragma once

#include "shard/job.h"

gkv_status handle_look(message *m, fault *err);
gkv_status handle_read(message *m, fault *err);
gkv_status handle_publications(message *m, fault *err);

/* The one that the sender has looked at. */
gkv_status subscribed_publication(const message *m, publication **out, fault *err);

void followers_notify(publication *p); /* of a new current edition */
void subscription_end(peer *p);

struct shard_carrier;
void subscriptions_carry(const struct shard_carrier *s, publication *p);
void subscribers_dismiss(job *j, const fault *why);
