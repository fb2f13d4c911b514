/* Carrying the operations that are under way: rounds and waiters. */
#include "shard/carry.h"

#include "shard/clip.h"
#include "shard/waiter.h"
#include "slot/carry.h"

/* The payer is the job, unless it is an observer. */
static void carry_row_frame(const shard_carrier *s, row_frame *f, account *payer)
{
    carrier *c = s->c;
    CARRY(c, f->count);
    CARRY(c, f->reserved_bytes);
    slice ids = {f->payload.owner, f->payload.data, f->count * sizeof *f->ids};
    carry_slice(c, c->reads ? &f->payload : &ids);
    carry_slice(c, &f->values);
    f->ids = (const uint64_t *)f->payload.data;
    f->payer = payer;
}

static void carry_row_frames(const shard_carrier *s, row_frames *all, account *payer)
{
    carrier *c = s->c;
    CARRY(c, all->count);
    for (row_frame **at = &all->first; carry_number(c, *at != NULL) && carrier_is_well(c);
         at = &(*at)->next) {
        if ((c->failed = !*at && !(*at = pool_alloc(c->pool, sizeof **at))))
            return;
        all->last = *at;
        carry_row_frame(s, *at, payer);
    }
}

static void carry_held(carrier *c, contribution *from)
{
    for (held **at = &from->first_held; carry_number(c, *at != NULL) && carrier_is_well(c);
         at = &(*at)->next) {
        if ((c->failed = !*at && !(*at = pool_alloc(c->pool, sizeof **at))))
            return;
        held *h = from->last_held = *at;
        CARRY(c, h->at);
        CARRY(c, h->end);
        CARRY(c, h->dtype);
        carry_slice(c, &h->values);
    }
}

static void carry_contribution(const shard_carrier *s, contribution *from)
{
    carrier *c = s->c;
    CARRY(c, from->begun);
    CARRY(c, from->done);
    CARRY(c, from->blocks);
    CARRY(c, from->holds);
    CARRY(c, from->flags);
    CARRY(c, from->priority);
    CARRY_REAL(c, from->weight);
    CARRY_REAL(c, from->unused_weight);
    CARRY(c, from->cursor);
    CARRY(c, from->batch);
    CARRY(c, from->base_version);
    CARRY(c, from->bundles);
    CARRY(c, from->pushes);
    CARRY(c, from->step);
    carry_held(c, from);
    carry_row_frames(s, &from->rows, &s->job->memory);
}

static void carry_bundles(const shard_carrier *s, open_round *r)
{
    carrier *c = s->c;
    uint32_t count = (uint32_t)carry_count(c, r->bundle_count);
    if (c->reads && count > 0)
        c->failed |= !(r->bundles = pool_alloc(c->pool, count * sizeof *r->bundles));
    r->bundle_count = r->bundles ? count : 0;
    EACH_BUNDLE(b, r)
    {
        carry_contribution(s, &b->values);
        CARRY(c, b->expected);
        CARRY(c, b->strand.part_len);
        CARRY(c, b->strand.index);
        CARRY(c, b->strand.count);
        CARRY(c, b->strand.stripe);
        CARRY(c, b->taken);
        CARRY(c, b->relay);
        CARRY(c, b->leg);
    }
}

static void carry_clipping(carrier *c, open_round *r)
{
    if (!carry_number(c, r->clipping != NULL))
        return;
    if ((c->failed |= !r->clipping && !(r->clipping = pool_alloc(c->pool, sizeof *r->clipping))))
        return;
    carry_memory(c, &r->clipping->sum, sizeof r->clipping->sum, NULL);
    CARRY(c, r->clipping->measured);
    CARRY(c, r->clipping->told);
    CARRY(c, r->clipping->awaited);
    CARRY_REAL(c, r->clipping->divisor);
}

/* The update goes on in the page where it has stopped, whoever else refers to that. So that one
 * goes again, as a copy. */
static void carry_unfinished_page(carrier *c, const open_round *r)
{
    stored *data = (stored *)r->part->data;
    if (!r->updated || r->closed == page_start(r->closed))
        return;
    size_t len = page_end(r->closed, data->len) - page_start(r->closed);
    for (array *a = data->arrays; a < data->arrays + ARRAY_COUNT; a++)
        if (array_page(a, r->closed))
            carry_memory(c, array_page(a, r->closed)->data, len * dtype_size(a->dtype), NULL);
}

static void carry_round(const shard_carrier *s, open_round *r)
{
    carrier *c = s->c;
    CARRY(c, r->working_bytes);
    CARRY(c, r->summed);
    CARRY(c, r->closed);
    CARRY(c, r->frontier);
    CARRY(c, r->blockers);
    CARRY(c, r->needed);
    CARRY(c, r->sealed);
    CARRY(c, r->skipped);
    CARRY(c, r->updated);
    CARRY(c, r->overflowed);
    CARRY(c, r->orphaned);
    CARRY(c, r->new_states);
    CARRY(c, r->base_version);
    CARRY(c, r->least_pushes);
    CARRY(c, r->laggards);
    CARRY(c, r->opened_us);
    CARRY(c, r->last_rank);
    CARRY(c, r->last_began_us);
    CARRY(c, r->next_to_last_began_us);
    carry_array(c, &r->sums, true);
    carry_unfinished_page(c, r);
    carry_bundles(s, r);
    carry_clipping(c, r);
    for (uint32_t rank = 0; rank < r->size; rank++)
        carry_contribution(s, &r->contributions[rank]);
}

void carry_rounds(const shard_carrier *s)
{
    CARRY_EACH (s->c, open_round, r, &s->job->rounds, link) {
        part *p = carry_part_reference(s, r ? r->part : NULL);
        if (!r && p && p->data && !p->round && s->job->roster.run)
            r = round_new(p);
        if (!(s->c->failed |= !r))
            carry_round(s, r);
    }
}

/* ---- Waiters ---- */

static void carry_errand(carrier *c, waiter *w)
{
    if (w->kind == WAIT_DECLARE || w->kind == WAIT_CREATE) {
        carry_part_info(c, &w->declared);
    } else if (w->kind == WAIT_SET) {
        CARRY(c, w->set.value.len);
        CARRY(c, w->set.value.dtype);
        carry_array(c, &w->set.value, true);
        CARRY(c, w->set.cursor);
        CARRY(c, w->set.reserved_bytes);
        CARRY(c, w->set.whole);
    } else {
        CARRY(c, w->pull.end);
        CARRY(c, w->pull.least);
        CARRY(c, w->pull.aim);
        CARRY(c, w->pull.patience_us);
    }
}

static void carry_waiter(const shard_carrier *s, waiter *w)
{
    carrier *c = s->c;
    waiter told = w ? *w : (waiter){0};
    CARRY(c, told.kind);
    told.peer = carry_peer_reference(s, told.peer);
    told.part = carry_part_reference(s, told.part);
    carry_frame(c, &told.asked);
    if (!w && told.peer && told.peer->job && told.part && carrier_is_well(c))
        w = waiter_new(told.kind, told.peer, told.part, &told.asked);
    if ((c->failed |= !w))
        return;
    CARRY(c, w->since_us);
    carry_row_frames(s, &w->rows, peer_account(w->peer));
    carry_errand(c, w);
}

void carry_waiters(const shard_carrier *s)
{
    job *j = s->job;
    CARRY_EACH (s->c, waiter, w, &j->waiters, in_job)
        carry_waiter(s, w);
    CARRY_EACH (s->c, part, p, &j->waited_on, in_waited_on) { /* for their order */
        p = carry_part_reference(s, p);
        if (p && s->c->reads) {
            list_remove(&p->in_waited_on);
            list_append(&j->waited_on, &p->in_waited_on);
        }
    }
}
