#include "worker/pull.h"

#include "base/text.h"
#include "worker/consistency.h"
#include "worker/keys.h"
#include "worker/rows.h"
#include "worker/tensor.h"

#include <inttypes.h>

/* A pull that waits for a newer version asks again this often, and so can be called off. */
#define NEWER_PATIENCE_US 500000
#define FIRST_PATIENCE_US 10000

/* Narrows the pieces to the elements that are wanted. For none, the home still tells the version.
 */
static void clip_pieces(op *o)
{
    uint64_t first = op_first_wanted(o), end = first + o->args.out.len;
    size_t kept = 0;
    for (size_t i = 0; i < o->step.piece_count; i++) {
        span s = o->step.pieces[i].span;
        uint64_t from = max_u64(s.first, first), to = min_u64(s.first + s.len, end);
        if (from < to)
            o->step.pieces[kept++].span = (span){s.shard, from, to - from};
    }
    if (kept == 0)
        o->step.pieces[kept++].span.len = 0;
    o->step.piece_count = kept;
}

/* The caller knows only the highest of the versions that it read. Versions mean nothing across a
 * restore, which an observer would not hear of. */
static void ask_only_for_changes(op *o, frame *f)
{
    const era_counts *seen = key_counts(worker_of(o), o->key);
    if (!(o->args.flags & GKV_CHANGED) || !seen->pulled || worker_of(o)->config.observer ||
        o->args.newer_than < seen->spread)
        return;
    f->flags |= FLAG_BASE;
    f->held_version = o->args.newer_than - seen->spread;
}

static void note_versions(const op *o)
{
    era_counts *seen = key_counts(worker_of(o), o->key);
    seen->pulled = true;
    seen->spread = max_u64(seen->spread, o->result.version - o->values.version_low);
}

void pull_values(op *o, void (*then)(op *o))
{
    key *k = o->key;
    bool newer = o->args.flags & GKV_NEWER;
    pull_request asked = {
        .least = newer ? o->args.newer_than + 1 : 0,
        .aim = o->values.aim,
        .patience_us = o->values.aim ? FIRST_PATIENCE_US << min_u64(o->request->attempts, 6)
                                     : NEWER_PATIENCE_US,
    };
    uint32_t flags = pull_pins(o) ? FLAG_PIN : 0;
    if (op_has_rows(o)) {
        o->values.wanted = !flags;
        frame f = {FRAME_PULL_ROWS, .flags = flags, .version = asked.aim,
                   .least_version = asked.least, .patience_us = (double)asked.patience_us};
        ask_only_for_changes(o, &f);
        rows_ask(o, f, then);
        return;
    }
    if (!op_place(o))
        return;
    clip_pieces(o);
    frame f = {FRAME_PULL, .flags = flags, .array = o->args.array, .birth = k->birth,
               .priority = op_priority(o)};
    if (!flags)
        op_expect_values(o, &f);
    for (piece *p = o->step.pieces; p < o->step.pieces + o->step.piece_count; p++) {
        uint8_t room[sizeof asked];
        writer body = WRITER_ON(room);
        f.offset = p->span.first;
        asked.end = p->span.first + p->span.len;
        put_pull_request(&body, &asked);
        op_ask(o, p, f, &body);
    }
    op_wait(o, then);
}

static gkv_status check_patience(const op *o, fault *err)
{
    const worker *w = worker_of(o);
    if (o->request->cancelled || o->request->error.status != GKV_OK)
        return fault_set(err, GKV_E_INTERRUPTED, "the wait for a newer version was called off");
    if (w->now_us - o->request->patient_since_us >= w->config.stall_timeout_us)
        return fault_set(err, GKV_E_TIMEOUT,
                         "no version above %" PRIu64 " came in %s (stall_timeout)",
                         o->args.newer_than, text_duration(w->config.stall_timeout_us).text);
    return GKV_OK;
}

static void after_pull(op *o)
{
    op_took_values(o);
    if (op_starts_over(o)) {
        o->request->outdated = true;
        return;
    }
    if (!o->failed && op_has_rows(o))
        note_versions(o);
    fault why;
    if (!o->failed && o->step.reply_flags & FLAG_NOT_YET) {
        if (check_patience(o, &why) == GKV_OK) {
            o->values.aim = 0;
            op_requeue(o, true);
            return;
        }
        op_explain(o, &why);
        op_note_failure(o, &why);
    }
    pull_over(o);
}

static void fetch(op *o)
{
    if (op_has_rows(o))
        o->values.wanted = true;
    else
        op_expect_values(o, &(frame){0});
    for (piece *p = o->step.pieces; p < o->step.pieces + o->step.piece_count; p++) {
        op_ask(o, p, (frame){FRAME_FETCH, .pin = p->pin}, NULL);
        p->pin = 0;
    }
    op_wait(o, pull_over);
}

void pull_start(op *o)
{
    if (o->request->reading == READ_FETCHING)
        fetch(o);
    else
        pull_values(o, after_pull);
}
