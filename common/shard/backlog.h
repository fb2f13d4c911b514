/* Frames that have come and must wait: for a chore, for a checkpoint that is being loaded, or for
 * one that has no room to be written in the background. They get no receipts, so a worker soon
 * stops. */
#pragma once

#include "shard/job.h"

/* Routes the frame, or keeps it. A failure ends the connection. */
gkv_status backlog_receive(peer *p, const frame *f, slice *payload, fault *err);

/* Frees the peer, whose connection has ended: now, or after its job's chores. */
void backlog_close(peer *p, const fault *why);

/* Routes some frames that need wait no longer. False if there were none. */
bool backlog_resume(job *j);
