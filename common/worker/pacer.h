/* Paces a worker's links, from loopback to slow ones with delay.
 *
 * Each link may have a window's worth of bytes that its shard has not yet received. The window
 * grows while receipts come back about as fast as on an idle link, and shrinks when they take
 * longer, so queues stay short and priorities mean something. All links share one window. That
 * keeps them in step, which matters because a range closes only as fast as its slowest
 * contribution. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct pacer {
    double window_bytes;
    uint32_t links;
    bool shares_servers; /* its links go to the slots of a map, over a network */
} pacer;

/* A frame that asked for a receipt. */
typedef struct mark {
    uint64_t bytes; /* that the receipt covers */
    uint64_t sent_us;
    bool limited; /* the window was mostly in use */
} mark;

#define WINDOW_MARKS 64

/* One link's account. Zeroed, it is idle. */
typedef struct link_window {
    uint64_t in_flight_bytes, unmarked_bytes;
    uint64_t idle_delay_us; /* the shortest round trip so far */
    mark marks[WINDOW_MARKS];
    uint32_t first_mark, mark_count;
} link_window;

void pacer_init(pacer *p);

/* A `pace`, from 0 to 1, is the share of the window that the frames in question may have. */

bool pacer_allows(const pacer *p, const link_window *w, double pace);

/* How far the values of a round that every rank has begun may run ahead of its results. */
size_t pacer_lead_bytes(const pacer *p, double pace);

/* The size that frames should have. */
size_t pacer_frame_bytes(const pacer *p, double pace);

/* Accounts for a frame, and says whether it is to ask for a receipt. */
bool pacer_sent(const pacer *p, link_window *w, double pace, size_t bytes, uint64_t now_us);

/* False if no receipt was due. */
bool pacer_receipt(pacer *p, link_window *w, uint64_t now_us);

/* Whether a window is mostly queue, and not bytes on their way. Only then does it cost nothing to
 * wait for results. */
bool window_is_near(const link_window *w);

/* Any round trip tells something of the link's delay. */
void window_observe(link_window *w, uint64_t delay_us);
