/* Operations that all ranks make and that store nothing: collectives, barriers and drains. */
#pragma once

#include "worker/send.h"

extern const cargo collective_cargo;

/* The operation of that cargo, which the ring shares. */
bool collective_next_frame(piece *p, const worker_link *c, frame *f, slice *payload);

/* Whether the operation suits the run's size and this rank. */
gkv_status collective_check(const worker *w, const op *o, fault *err);

uint64_t collective_digest(const op *o); /* a consignment's `call` */

/* The payload of a piece's OPEN. */
void collective_put_opening(writer *w, const piece *p);

/* Gives a send or a receive the id of its pair of ranks, so that each pair has its own order. */
void transfer_address(op *o);

void send_or_receive_start(op *o);
void allreduce_start(op *o);
void reduce_scatter_start(op *o);
void allgather_start(op *o);
void broadcast_start(op *o);
void gather_start(op *o);
void collective_start(op *o);
void drain_start(op *o);
