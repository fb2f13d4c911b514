/* Carrying a shard of one job to another process, in the middle of whatever its clients are doing.
 * Given the same events from then on, the two do the same. */
#pragma once

#include "shard/job.h"
#include "wire/carrier.h"

/* Only work that ends by itself stands in the way: chores, and requests to the disk. */
bool shard_can_be_carried(const shard *s);

/* Whether the connection reads a checkpoint's files. It must be closed first. */
bool endpoint_is_viewing(endpoint end);

/* `ends` are all its connections. The receiver's shard has just these, in the same order, and they
 * have had no frame. After a failure it can still be freed. */
void carry_shard(carrier *c, shard *s, const endpoint *ends, size_t count);

/* The rest is for the shard's own files. */

typedef struct shard_carrier {
    carrier *c;
    job *job;
    const endpoint *ends;
    size_t count;
} shard_carrier;

/* At the receiver these give its own. They accept NULL, and give it after a failure. */
peer *carry_peer_reference(const shard_carrier *s, const peer *p);
struct part *carry_part_reference(const shard_carrier *s, const struct part *p);

void carry_rounds(const shard_carrier *s);
void carry_waiters(const shard_carrier *s);
void carry_shelf(const shard_carrier *s);
void pins_carry(const shard_carrier *s, peer *p);
