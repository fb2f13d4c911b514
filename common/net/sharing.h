/* How a greeted connection within a host moves to shared memory.
 *
 * The client listens on an abstract Unix socket, and names it in its hello with a secret token. The
 * server connects, sends the token and sealed memory, and says so in its welcome. Both then close
 * the TCP connection. Neither the socket nor the memory has a path, so nothing is ever left behind.
 *
 * Anyone in the network namespace can connect to that socket, but lacks the token. Nobody else can
 * listen under its name, since the server takes an offer only over a direct connection from its own
 * namespace. That also leaves in place a proxy or tunnel that the user has put between them.
 *
 * Ranks of one host, *siblings*, meet in the same way, but learn each other's offers from their
 * run. */
#pragma once

#include "net/stream.h"
#include "wire/hello.h"

/* The same number for all processes that could meet so, as far as one can tell; or 0. */
uint64_t sharing_machine(void);

/* ---- The client ---- */

/* Fills in an offer for the connected stream, and returns the listener; or -1, and why not. */
int sharing_offer(const stream *s, memory_offer *out, fault *why);

int sharing_listen(memory_offer *out, fault *why); /* the same for siblings */
void sharing_stop_listening(int listener);         /* accepts -1 */

/* Makes the stream of a call that has already been made. It never blocks. */
gkv_status sharing_accept(int listener, const memory_offer *offer, stream *out, uint32_t *sender,
                          fault *err);

/* ---- The server ---- */

/* The size of ring for the next client of a thread that has so many: they shrink as it has more. */
uint32_t sharing_ring_bytes(size_t peers);

/* Makes the stream that is to replace `s`, or says why not. It never blocks. */
gkv_status sharing_grant(const stream *s, const memory_offer *offer, size_t ring_bytes, stream *out,
                         fault *err);

/* The same for a sibling. With no `ring_bytes`, the Unix socket carries the frames itself. */
gkv_status sharing_call(const memory_offer *offer, uint32_t ring_bytes, uint32_t sender,
                        stream *out, fault *err);
