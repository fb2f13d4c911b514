#include "worker/pacer.h"

#include "base/util.h"

#include <math.h>

#define MIN_WINDOW_BYTES (64.0 * KIB)
#define FIRST_WINDOW_BYTES (256.0 * KIB)
#define MAX_WINDOW_BYTES (256.0 * MIB)

/* A server's link carries several slots and their backups' sums, which must not wait behind a
 * window for each. A result there takes three frames' time: to the primary, the backup and back. */
#define MIN_SLOT_WINDOW_BYTES (8.0 * KIB)
#define MIN_LEAD_BYTES (48.0 * KIB)

/* How long a queue may be, beyond half the idle round trip. The time covers the scheduler's jitter.
 * On a fast link the size comes first, so that what is queued stays in the cache. */
#define QUEUE_US 4000
#define QUEUE_BYTES (1.0 * MIB)

/* So many frames and receipts make a window. */
#define STEPS 4

void pacer_init(pacer *p)
{
    *p = (pacer){.window_bytes = FIRST_WINDOW_BYTES};
}

bool pacer_allows(const pacer *p, const link_window *w, double pace)
{
    /* With no receipt to come, nothing would open the window again. */
    return w->mark_count == 0 ||
           (w->mark_count < WINDOW_MARKS && (double)w->in_flight_bytes < p->window_bytes * pace);
}

size_t pacer_lead_bytes(const pacer *p, double pace)
{
    return (size_t)(fmax(p->window_bytes, MIN_LEAD_BYTES) * pace);
}

size_t pacer_frame_bytes(const pacer *p, double pace)
{
    return (size_t)(p->window_bytes * pace) / STEPS;
}

bool pacer_sent(const pacer *p, link_window *w, double pace, size_t bytes, uint64_t now_us)
{
    w->in_flight_bytes += bytes;
    w->unmarked_bytes += bytes;
    if ((double)w->unmarked_bytes < p->window_bytes * pace / (2 * STEPS))
        return false;
    bool limited = (double)w->in_flight_bytes >= p->window_bytes * pace / 2;
    w->marks[(w->first_mark + w->mark_count++) % WINDOW_MARKS] =
        (mark){w->unmarked_bytes, now_us, limited};
    w->unmarked_bytes = 0;
    return true;
}

bool window_is_near(const link_window *w)
{
    return w->idle_delay_us < QUEUE_US;
}

void window_observe(link_window *w, uint64_t delay_us)
{
    if (w->idle_delay_us == 0 || delay_us < w->idle_delay_us)
        w->idle_delay_us = max_u64(delay_us, 1);
}

bool pacer_receipt(pacer *p, link_window *w, uint64_t now_us)
{
    if (w->mark_count == 0)
        return false;
    mark m = w->marks[w->first_mark];
    w->first_mark = (w->first_mark + 1) % WINDOW_MARKS;
    w->mark_count--;
    w->in_flight_bytes -= m.bytes;

    uint64_t delay_us = max_u64(now_us - m.sent_us, 1);
    window_observe(w, delay_us);
    /* Over a window's worth of receipts, this moves it to where the delay would be on target, but
     * at most to twice or half its size. */
    double queue_us = fmin(QUEUE_US, (double)delay_us * QUEUE_BYTES / p->window_bytes);
    double target_us = 1.5 * (double)w->idle_delay_us + queue_us;
    double change = fmax(-0.5, fmin(1, target_us / (double)delay_us - 1));
    if (change < 0 || m.limited)
        p->window_bytes += change * (double)m.bytes / p->links;
    double least = p->shares_servers ? MIN_SLOT_WINDOW_BYTES : MIN_WINDOW_BYTES;
    p->window_bytes = fmax(least, fmin(MAX_WINDOW_BYTES, p->window_bytes));
    return true;
}
