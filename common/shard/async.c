#include "shard/async.h"

#include "shard/access.h"
#include "shard/answer.h"
#include "shard/pile.h"

static bool streams_back(const part *p, const contribution *s)
{
    return s->flags & FLAG_WANT && s->weight > 0 && p->data->spec.staleness == STALENESS_UNBOUNDED;
}

gkv_status async_take(open_round *r, contribution *s, const message *m, slice values, fault *err)
{
    const frame *f = m->frame;
    part *p = r->part;
    const scratch *tools = &round_shard(r)->tools;
    update u = {.at = s->cursor, .len = f->len_elems, .gradient = values, .step = s->step};
    reduce_input incoming = {values.data, f->dtype,
                             p->data->spec.reduce == REDUCE_SUM ? s->weight : 1};
    slice widened = {0};
    if (incoming.weight != 1 || f->dtype != r->sums.dtype) {
        if (!slice_new(tools->pool, u.len * dtype_size(r->sums.dtype), &widened))
            return fault_no_memory(err);
        tools->kernels->reduce(REDUCE_SUM, r->sums.dtype, widened.data, &incoming, 1, u.len);
        u.gradient = widened;
    }
    gkv_status status = part_apply(p, (change){CHANGE_UPDATE, .update = &u}, err);
    s->flags |= u.overflowed ? FLAG_OVERFLOW : 0;
    if (status == GKV_OK && streams_back(p, s)) {
        frame result = {FRAME_RESULT, (uint8_t)p->data->spec.dtype, .len_elems = f->len_elems,
                        .key = p->id, .offset = f->offset,          .priority = s->priority};
        part_send(p, m->from, &result, slice_ref(u.plain),
                  (packing){p->data->spec.pull_codec, p->data->spec.zstd});
    }
    slice_drop(&u.plain);
    slice_drop(&widened);
    return status;
}

void async_find_laggards(open_round *r)
{
    r->least_pushes = UINT64_MAX / 2;
    r->laggards = 0;
    for (uint32_t rank = 0; rank < r->size; rank++) {
        uint64_t pushes = r->contributions[rank].pushes;
        if (!member_counts(&round_run(r)->members[rank]) || pushes > r->least_pushes)
            continue;
        r->laggards = pushes < r->least_pushes ? 1 : r->laggards + 1;
        r->least_pushes = pushes;
    }
}

static gkv_status answer(open_round *r, contribution *s, peer *from, fault *err)
{
    part *p = r->part;
    job_stats *stats = &p->job->stats;
    s->begun = s->done = false;
    if (s->pushes++ == r->least_pushes && r->laggards-- <= 1)
        async_find_laggards(r);
    part_note(p, (change){CHANGE_COUNT, .counts.version = s->weight > 0});
    stats->rounds += p->data->home;
    stats->skipped_rounds += p->data->home && s->flags & FLAG_SKIP;
    stats->overflowed_rounds += (s->flags & FLAG_OVERFLOW) != 0;
    if (s->flags & FLAG_SKIP) {
        uint8_t room[sizeof(uint32_t)];
        writer ranks = WRITER_ON(room);
        put_u32(&ranks, from->rank);
        round_send_skipped(r, from, &ranks);
    }
    frame result = {FRAME_RESULT,
                    .flags = s->flags & FLAG_OVERFLOW,
                    .key = p->id,
                    .offset = p->data->first,
                    .version = p->data->version,
                    .priority = s->priority};
    bool pulls = s->flags & FLAG_WANT && !streams_back(p, s);
    result.flags |= pulls ? 0 : FLAG_LAST;
    if (result.flags)
        outbox_add_values(&from->out, &result, (slice){0}, (packing){0});
    if (pulls)
        TRY(pull_begin(from, p, &result, &(pull_request){.end = p->data->first + p->data->len},
                       err));
    access_settle(p);
    return GKV_OK;
}

static gkv_status finish_some(chore *c, fault *err)
{
    open_round *r = CONTAINER_OF(c, open_round, chore);
    contribution *s = &r->contributions[r->last_rank];
    if (s->rows.count > 0 || r->part->data->spec.expire_after > 0) {
        TRY(pile_apply(r, s, 1, s->step, err));
        s->flags |= r->overflowed ? FLAG_OVERFLOW : 0;
        r->overflowed = false;
    }
    return answer(r, s, round_run(r)->members[r->last_rank].peer, err);
}

gkv_status async_finish(open_round *r, uint32_t rank, fault *err)
{
    r->last_rank = rank;
    r->chore.step = finish_some;
    return chore_start(r->part->job, &r->chore, err);
}

bool async_holds_back(const part *p, const peer *puller)
{
    const open_round *r = p->round;
    int64_t staleness = p->data->spec.staleness;
    return staleness != STALENESS_UNBOUNDED && r && puller->run &&
           r->contributions[puller->rank].pushes > r->least_pushes + (uint64_t)staleness;
}
