#include "shard/contribute.h"

#include "shard/async.h"
#include "shard/bundle.h"
#include "shard/clip.h"
#include "shard/sum.h"

static gkv_status begin_contribution(open_round *r, const message *m, fault *err)
{
    const frame *f = m->frame;
    part *p = r->part;
    peer *from = m->from;
    contribution *s = &r->contributions[from->rank];
    bool sync = part_is_sync(p), brings = !(f->flags & FLAG_EMPTY);
    bool rooted = p->kind->has_root;
    if (s->begun || f->epoch != from->run->epoch || !round_includes(r, from->rank) ||
        (sync && part_is_key(p) && f->round != part_next_round(p)))
        return fault_protocol(err, "a push of '%s' for round %u, out of turn", p->name, f->round);
    if (brings && (f->weight == 0 || f->flags & FLAG_SKIP ||
                   (rooted && from->rank != p->data->collective.root)))
        return fault_protocol(err, "a push of '%s' with values that cannot count", p->name);
    if (f->flags & FLAG_CARRIED && !(brings && f->flags & FLAG_RELAYED && part_sums(p)))
        return fault_protocol(err, "a push of '%s' that no relay can carry", p->name);
    TRY(clip_begin(r, m, err));
    if (f->flags & FLAG_RELAYED)
        TRY(bundles_expect(r, f, err));

    *s = (contribution){
        .begun = true,
        .blocks = s->blocks,
        /* A rank in this process that waits for the result anyway can lend its tensor until then.
         */
        .holds = from->run->deterministic || rooted || (from->traits.lends && f->flags & FLAG_WANT),
        .flags = f->flags & (FLAG_SKIP | FLAG_WANT | FLAG_BASE | FLAG_CLIP |
                             (from->traits.lends ? FLAG_IN_PLACE : 0)),
        .priority = f->priority,
        .weight = brings ? f->weight : 0,
        .unused_weight = !brings && f->flags & FLAG_UNUSED ? f->weight : 0,
        .batch = f->batch,
        .base_version = f->version,
        .bundles = f->flags & FLAG_RELAYED ? f->bundles : 0,
        .pushes = s->pushes,
    };
    if (!sync && brings) {
        part_note(p, (change){CHANGE_COUNT, .counts.steps = 1});
        s->step = p->data->steps;
    }
    uint64_t now_us = m->job->shard->now_us;
    from->run->members[from->rank].last_push_us = now_us;
    from->run->members[from->rank].owed_clips += r->clipping != NULL;
    r->last_rank = from->rank;
    r->next_to_last_began_us = r->last_began_us;
    r->last_began_us = now_us;
    return GKV_OK;
}

gkv_status take_values(open_round *r, contribution *s, message *m, fault *err)
{
    const frame *f = m->frame;
    part *p = r->part;
    if (s->weight == 0 || (f->dtype != p->data->spec.dtype && f->dtype != r->sums.dtype))
        return fault_protocol(err, "values that do not fit '%s'", p->name);
    TRY(part_check_range(p, f, s->cursor, err));
    mirror *backup = part_is_sync(p) && part_sums(p) ? m->job->shard->config.mirror : NULL;
    debt *owed = backup ? backup->summing(backup) : NULL;
    slice values = {0};
    if (owed)
        m->job->stats.wire_bytes_in += f->len_bytes;
    else
        TRY(message_values(m, &values, err));
    m->job->stats.plain_bytes_in += f->len_elems * dtype_size(p->data->spec.dtype);

    gkv_status status = GKV_OK;
    if (!part_is_sync(p))
        status = async_take(r, s, m, values, err);
    else if (!(owed ? sum_owe(r, s, f, owed) : sum_take(r, s, f, values)))
        status = stored_no_memory(p->data, err);
    slice_drop(&values);
    s->cursor += f->len_elems;
    s->done = s->cursor == p->data->len;
    return status;
}

part *part_pushed(const message *m, fault *err)
{
    part *p = map_get(&m->job->parts, m->frame->key);
    if (p && part_is_ready(p) && p->data->birth == m->frame->birth)
        return p;
    fault_format(err, GKV_E_NOT_FOUND, "%s pushed a key that has been deleted since it declared it",
                 run_name(m->from->run, m->from->rank).text);
    return NULL;
}

gkv_status handle_push(message *m, fault *err)
{
    const frame *f = m->frame;
    part *p = part_pushed(m, err);
    if (!p)
        return err->status;
    if (f->type != p->kind->push_type || (f->type == FRAME_PUSH_ROWS && f->flags & FLAG_WANT))
        return fault_protocol(err, "a push that is not for a key like '%s'", p->name);
    if (f->flags & FLAG_FIRST) {
        TRY(round_open(p, err));
        TRY(begin_contribution(p->round, m, err));
    }
    open_round *r = p->round;
    contribution *s = r ? &r->contributions[m->from->rank] : NULL;
    if (!s || !s->begun || s->done || (f->flags & FLAG_EMPTY && s->weight > 0) ||
        (f->flags & FLAG_CARRIED && !(f->flags & FLAG_FIRST)))
        return fault_protocol(err, "a push of '%s' that has no beginning", p->name);
    if (f->flags & (FLAG_EMPTY | FLAG_CARRIED)) {
        s->cursor = p->data->len;
        s->done = true;
    } else {
        TRY(p->kind->take(r, s, m, err));
    }
    if (part_is_sync(p))
        return round_advance_after(r, s, err);
    return s->done ? async_finish(r, m->from->rank, err) : GKV_OK;
}
