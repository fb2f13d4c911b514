#include "shard/clip.h"

#include "shard/answer.h"
#include "shard/close.h"
#include "shard/contribute.h"
#include "shard/sum.h"

gkv_status clip_begin(open_round *r, const message *m, fault *err)
{
    const part *p = r->part;
    bool clips = m->frame->flags & FLAG_CLIP, is_first = !r->contributions[r->last_rank].begun;
    if (clips &&
        (p->kind != &tensor_kind || !part_is_sync(p) || !dtypes[p->data->spec.dtype].is_float))
        return fault_protocol(err, "a push of '%s' that cannot be clipped", p->name);
    if (clips == (r->clipping != NULL))
        return GKV_OK;
    if (!is_first)
        return fault_set(err, GKV_E_MISMATCH,
                         "key '%s': rank %u pushes it with max_grad_norm, and rank %u without",
                         p->name, clips ? m->from->rank : r->last_rank,
                         clips ? r->last_rank : m->from->rank);
    r->clipping = pool_alloc(round_shard(r)->tools.pool, sizeof *r->clipping);
    return r->clipping ? GKV_OK : fault_no_memory(err);
}

static gkv_status measure_range(open_round *r, range *next, fault *err)
{
    update *u = &next->update;
    if (r->skipped || next->weight == 0)
        return GKV_OK;
    TRY(range_check(r, next, err));
    if (!sum_complete(r, next))
        return fault_no_memory(err);
    r->summed = max_u64(r->summed, u->at + u->len);
    double divisor = r->part->data->spec.reduce == REDUCE_MEAN ? next->weight : 1;
    for (uint64_t at = u->at, end = at + u->len; at < end; at += CODEC_CHUNK_ELEMS)
        squares_add(&r->clipping->sum, r->sums.dtype, array_at(&r->sums, at),
                    min_u64(end - at, CODEC_CHUNK_ELEMS), divisor);
    return GKV_OK;
}

static void tell_squares(open_round *r)
{
    for (uint32_t rank = 0; rank < r->size; rank++) {
        peer *to = round_listener(r, rank);
        if (!to)
            continue;
        writer body = {0};
        put_squares(&body, &r->clipping->sum);
        outbox_add(&to->out, &(frame){FRAME_SQUARES, .key = r->part->id}, &body);
    }
    r->clipping->told = true;
}

gkv_status clip_measure(open_round *r, fault *err)
{
    clipping *c = r->clipping;
    for (uint64_t until = c->measured + STEP_ELEMS; c->measured < r->frontier;) {
        if (c->measured >= until)
            return GKV_E_PENDING;
        range next = range_at(r, c->measured);
        TRY(measure_range(r, &next, err));
        c->measured += next.update.len;
        round_release_held(r, c->measured);
    }
    if (c->measured == r->part->data->len && !c->told)
        tell_squares(r);
    return GKV_OK;
}

bool clip_awaits(const open_round *r, uint32_t rank)
{
    return r->clipping && r->clipping->told && r->contributions[rank].flags & FLAG_CLIP &&
           round_run(r)->members[rank].state != MEMBER_LOST;
}

bool clip_is_decided(open_round *r)
{
    clipping *c = r->clipping;
    c->awaited = 0;
    for (uint32_t rank = 0; c->told && rank < r->size; rank++)
        c->awaited += clip_awaits(r, rank);
    if (!c->told || c->awaited > 0)
        return false;
    r->skipped |= c->divisor == 0; /* all who pushed it have been lost */
    return true;
}

static void settle_debt(open_round *r, uint32_t rank)
{
    r->contributions[rank].flags &= ~(uint32_t)FLAG_CLIP;
    round_run(r)->members[rank].owed_clips--;
}

gkv_status handle_clip(message *m, fault *err)
{
    const frame *f = m->frame;
    part *p = part_pushed(m, err);
    if (!p)
        return err->status;
    open_round *r = p->round;
    if (!r || !clip_awaits(r, m->from->rank) || f->divisor < 1)
        return fault_protocol(err, "a divisor for '%s', out of turn", p->name);
    clipping *c = r->clipping;
    if (c->divisor != 0 && c->divisor != f->divisor)
        return fault_set(err, GKV_E_MISMATCH,
                         "key '%s': rank %u would clip it otherwise than the others: all must give "
                         "the same max_grad_norm, and the same keys in one request",
                         p->name, m->from->rank);
    c->divisor = f->divisor;
    r->skipped |= (f->flags & FLAG_SKIP) != 0;
    r->overflowed |= (f->flags & FLAG_SKIP) != 0;
    settle_debt(r, m->from->rank);
    return c->awaited-- > 1 ? GKV_OK
                            : round_advance_after(r, &r->contributions[m->from->rank], err);
}

void clip_end(open_round *r)
{
    if (!r->clipping)
        return;
    for (uint32_t rank = 0; rank < r->size; rank++)
        if (r->contributions[rank].flags & FLAG_CLIP)
            settle_debt(r, rank);
    round_run(r)->clipped_rounds -= r->sealed;
    pool_release(r->clipping);
}
