#include "worker/stall.h"

#include "base/text.h"
#include "worker/link.h"

#include <stdio.h>

/* Only a shard knows whom an operation waits for. */
static void ask_why(worker *w, op *o)
{
    const piece *p = o->step.pieces;
    while (!p->awaited)
        p++;
    if (*o->args.key)
        snprintf(w->stalled, sizeof w->stalled, "%s of '%s'", op_verb(o), o->args.key);
    else
        snprintf(w->stalled, sizeof w->stalled, "a %s", op_verb(o));
    w->warned_us = w->now_us;
    w->stalled_us = w->now_us - o->step.progress_us;
    outbox_add(&w->links[p->span.shard]->out, &(frame){FRAME_WHY, .key = o->id, .call = WHY_CALL},
               NULL);
}

void stall_explained(worker *w, const char *text)
{
    if (w->stalled_us < w->config.stall_timeout_us) {
        if (*text)
            log_warn(w->config.log, "waiting %s on %s", text_duration(w->stalled_us).text, text);
        return;
    }
    fault why;
    fault_format(&why, GKV_E_TIMEOUT, "gave up after %s (stall_timeout) on %s",
                 text_duration(w->config.stall_timeout_us).text, *text ? text : w->stalled);
    worker_fail(w, &why, FLAG_EVERYONE);
}

void stalls_tick(worker *w)
{
    uint64_t now_us = w->now_us;
    op *oldest = LIST_HEAD_OF(&w->in_flight, op, step.in_flight);
    if (!oldest)
        return;
    uint64_t waited_us = now_us - oldest->step.progress_us, warning_us = w->config.stall_warning_us;
    if (waited_us >= w->config.stall_timeout_us ||
        (waited_us >= warning_us && now_us - w->warned_us >= warning_us))
        ask_why(w, oldest);
}
