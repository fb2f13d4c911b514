#include "worker/stall.h"

#include "base/text.h"
#include "worker/link.h"

#include <stdio.h>

static uint32_t awaited_shard(const op *o)
{
    if (o->kind == OP_CALL)
        return o->call.shard;
    const piece *p = o->step.pieces;
    while (!p->awaited)
        p++;
    return p->span.shard;
}

/* Only a shard knows whom an operation waits for. */
static void ask_why(worker *w, op *o)
{
    if (*o->args.key)
        snprintf(w->stalled, sizeof w->stalled, "%s of '%s'", op_verb(o), o->args.key);
    else
        snprintf(w->stalled, sizeof w->stalled, "a %s", op_verb(o));
    w->warned_us = w->now_us;
    w->stalled_us = w->now_us - o->step.progress_us;
    frame why = {FRAME_WHY, .key = o->kind == OP_CALL ? 0 : o->id, .call = WHY_CALL};
    outbox_add(&w->links[awaited_shard(o)]->out, &why, NULL);
}

void worker_forgive(worker *w, uint64_t pause_us, uint64_t now_us)
{
    w->stalled_us = 0;
    LIST_EACH (op, o, &w->in_flight, step.in_flight)
        postpone(&o->step.progress_us, pause_us, now_us);
    LIST_EACH (request, r, &w->requests, link) {
        postpone(&r->patient_since_us, pause_us, now_us);
        postpone(&r->seen_since_us, pause_us, now_us);
    }
}

/* A disk that is slow, but gets on, is no stall. */
static void note_disk_progress(worker *w, uint64_t idle_us)
{
    w->stalled_us = idle_us;
    LIST_EACH (op, o, &w->in_flight, step.in_flight)
        o->step.progress_us = max_u64(o->step.progress_us, w->now_us - min_u64(idle_us, w->now_us));
}

void stall_explained(worker *w, const char *label, const char *text, uint64_t disk_idle_us)
{
    char with_disk[FAULT_MESSAGE_BYTES];
    if (disk_idle_us < w->stalled_us)
        note_disk_progress(w, disk_idle_us);
    if (disk_idle_us != UINT64_MAX) {
        snprintf(with_disk, sizeof with_disk, "%s%sthe disk of %s", text, *text ? "; and " : "",
                 label);
        text = with_disk;
    }
    if (w->stalled_us < w->config.stall_timeout_us) {
        if (*text && w->stalled_us >= w->config.stall_warning_us)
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
