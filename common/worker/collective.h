/* Operations that all ranks make and that store nothing: collectives, barriers and drains. */
#pragma once

#include "worker/send.h"

extern const cargo collective_cargo;

/* The operation of that cargo, which the ring shares. */
bool collective_next_frame(piece *p, const worker_link *c, frame *f, slice *payload);

void allreduce_start(op *o);
void broadcast_start(op *o);
void gather_start(op *o);
void collective_start(op *o);
void drain_start(op *o);
