#include "shard/bundle.h"

#include "shard/close.h"
#include "shard/contribute.h"
#include "shard/sum.h"

#include <string.h>

/* Makes sure that there are bundles up to that number. */
static gkv_status provide(open_round *r, uint32_t last, fault *err)
{
    if (last >= r->size || !part_is_sync(r->part) || r->part->data->table ||
        r->part->data->len == 0 || round_run(r)->deterministic || round_run(r)->survives_loss ||
        round_is_pairwise(r))
        return fault_protocol(err, "a relay for '%s', which can have none", r->part->name);
    if (last < r->bundle_count)
        return GKV_OK;
    uint32_t count = (uint32_t)min_u64(2 * last + 2, r->size);
    bundle *more = pool_alloc(round_shard(r)->tools.pool, count * sizeof *more);
    if (!more)
        return fault_no_memory(err);
    if (r->bundles)
        memcpy(more, r->bundles, r->bundle_count * sizeof *more);
    else
        round_run(r)->relayed_rounds++;
    pool_release(r->bundles);
    r->bundles = more;
    r->bundle_count = count;
    return GKV_OK;
}

gkv_status bundles_expect(open_round *r, const frame *f, fault *err)
{
    uint32_t first = bundle_number(f->bundles), count = bundle_count(f->bundles);
    TRY(provide(r, count > 0 ? first + count - 1 : UINT32_MAX, err));
    for (bundle *b = r->bundles + first; b < r->bundles + first + count; b++)
        b->expected = true;
    return GKV_OK;
}

static gkv_status begin_bundle(part *p, const message *m, fault *err)
{
    const frame *f = m->frame;
    uint32_t number = bundle_number(f->bundle), strands = bundle_count(f->bundle);
    uint32_t index = strands > 1 ? number : 0;
    bool brings = !(f->flags & FLAG_EMPTY);
    TRY(round_open(p, err));
    TRY(provide(p->round, number, err));
    bundle *b = &p->round->bundles[number];
    if (b->values.begun || p->round->sealed || f->epoch != m->from->run->epoch ||
        index >= strands || strands > strands_most(p->data->len) ||
        (brings && (f->weight == 0 || !part_sums(p))))
        return fault_protocol(err, "a bundle of '%s', out of turn", p->name);

    b->strand = strand_of(p->data->len, index, strands);
    b->relay = m->from->rank;
    b->leg = f->leg;
    b->values = (contribution){
        .begun = true,
        .done = !brings,
        .blocks = b->values.blocks,
        .holds = strands > 1, /* since the sums can have no gaps */
        .flags = f->flags & (FLAG_WANT | FLAG_BASE),
        .priority = f->priority,
        .weight = brings ? f->weight : 0,
        .cursor = brings ? strand_at(&b->strand, 0) : p->data->len,
        .base_version = f->version,
    };
    return GKV_OK;
}

static gkv_status take_stripe(open_round *r, bundle *b, message *m, fault *err)
{
    if (b->values.done || m->frame->len_elems > strand_run(&b->strand, b->taken))
        return fault_protocol(err, "values beyond a strand of '%s'", r->part->name);
    TRY(take_values(r, &b->values, m, err));
    b->taken += m->frame->len_elems;
    b->values.cursor = strand_at(&b->strand, b->taken);
    b->values.done = b->values.cursor == r->part->data->len;
    return GKV_OK;
}

gkv_status handle_bundle(message *m, fault *err)
{
    const frame *f = m->frame;
    part *p = part_pushed(m, err);
    if (!p)
        return err->status;
    if (f->flags & FLAG_FIRST)
        TRY(begin_bundle(p, m, err));

    open_round *r = p->round;
    uint32_t number = bundle_number(f->bundle);
    bundle *b = r && number < r->bundle_count ? &r->bundles[number] : NULL;
    if (!b || !b->values.begun || b->relay != m->from->rank)
        return fault_protocol(err, "a bundle of '%s' that has no beginning", p->name);
    if (!(f->flags & FLAG_EMPTY))
        TRY(take_stripe(r, b, m, err));

    return round_advance_after(r, &b->values, err);
}

/* Results may still be on their way when the run is over here. */
gkv_status handle_for_relay(message *m, fault *err)
{
    const shard *s = m->job->shard;
    if (!s->config.relay || !m->from->seated)
        return fault_protocol(err, "a frame for a relay, which this is not");
    return s->config.relay(s->config.relay_arg, m->from->rank, m->frame, *m->payload, s->now_us,
                           err);
}
