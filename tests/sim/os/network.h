/* Simulated descriptors: TCP connections between processes, and eventfds. */
#pragma once

#include "tests/sim/os/kernel.h"

typedef struct weather {
    uint32_t latency_us;   /* of the slowest connections */
    uint32_t bytes_per_us; /* of the fastest */
    bool small_frames;     /* as on a slow link, so that even a small key takes several */
} weather;

void network_start(weather typical);
void network_finish(void); /* fails if a descriptor is still open */

/* Gives the two ends of a new connection. */
void network_connect(process *from, process *to, int fds[2]);

/* What is written to `fd` takes far longer than over any other connection. */
void network_slow_down(int fd);

/* What is written to `fd` from here on is frames, which the trace shows. */
void network_expect_frames(int fd);

/* Nothing passes between the two, or if `b` is NULL between `a` and anyone, until it is mended. */
void network_cut(const process *a, const process *b);
void network_mend(const process *a, const process *b);
bool network_is_cut(const process *a, const process *b);

/* The same in one direction. The second accepts NULLs. */
void network_cut_from(const process *from, const process *to);
void network_mend_from(const process *from, const process *to);
bool network_is_cut_from(const process *from, const process *to); /* by either kind of cut */

/* Ends all of the process's connections. The end of what it had sent may be lost. */
void process_kill(process *p);

/* From when the descriptor can be read or written, for all that is known now. If that changes,
 * `watcher` is poked. */
uint64_t descriptor_ready_us(int fd, bool to_write, fiber *watcher);
