#include "shard/sum.h"
#include "shard/clip.h"
#include "slot/partial_sum.h"

static bool hold(open_round *r, contribution *s, const frame *f, slice values)
{
    pool *from = round_shard(r)->tools.pool;
    held *h = pool_alloc(from, sizeof *h);
    if (!h)
        return false;
    *h = (held){.at = s->cursor, .end = s->cursor + f->len_elems, .dtype = f->dtype};
    /* A plain push from this process needs its tensor back before the other ranks have pushed. */
    bool may_stay_lent = s->flags & FLAG_WANT || !part_is_key(r->part);
    if (values.owner && (values.owner->pool || may_stay_lent)) {
        h->values = slice_ref(values);
    } else if (!slice_copy(from, values.data, values.len, &h->values)) {
        pool_release(h);
        return false;
    }
    *(s->first_held ? &s->last_held->next : &s->first_held) = h;
    s->last_held = h;
    return true;
}

/* The sums can have no gaps, so the contribution's later values are held too. */
bool sum_owe(open_round *r, contribution *s, const frame *f, debt *d)
{
    if (!hold(r, s, f, (slice){0}))
        return false;
    s->holds = true;
    s->last_held->debt = d;
    d->held = s->last_held;
    d->frame = *f;
    return true;
}

gkv_status shard_pay(shard *s, debt *d, slice payload, fault *err)
{
    slice values;
    if (payload.len != d->frame.len_bytes)
        return fault_protocol(err, "values that are not those which were sent before");
    TRY(payload_decode(&s->tools, &d->frame, payload, NULL, &values, err));
    if (values.owner)
        d->held->values = values;
    else if (!slice_copy(s->tools.pool, values.data, values.len, &d->held->values))
        return fault_no_memory(err);
    d->held->debt = NULL;
    return GKV_OK;
}

/* A page that is part of a caller's tensor. */
typedef struct lent_page {
    buffer page;
    buffer *loan;
} lent_page;

static void give_back(buffer *page)
{
    lent_page *lent = CONTAINER_OF(page, lent_page, page);
    buffer *loan = lent->loan;
    pool_release(lent);
    buffer_unref(loan);
}

/* Then the result is where its rank wants it, without a copy. */
static bool can_be_the_sums(const open_round *r, const contribution *s, const frame *f,
                            slice values)
{
    const stored *data = r->part->data;
    return s->flags & FLAG_IN_PLACE && data->collective.kind == COLLECTIVE_ALLREDUCE &&
           values.owner && !round_run(r)->deterministic && s->weight == 1 &&
           f->dtype == r->sums.dtype && r->summed == s->cursor &&
           s->cursor == page_start(s->cursor) &&
           s->cursor + f->len_elems == page_end(s->cursor, data->len);
}

static bool make_the_sums(open_round *r, const frame *f, slice values)
{
    pool *from = round_shard(r)->tools.pool;
    lent_page *lent = pool_alloc(from, sizeof *lent);
    if (!lent)
        return false;
    *lent = (lent_page){{values.data, 1, .returned = give_back, .capacity = values.len},
                        buffer_ref(values.owner)};
    bool ok = array_put(&r->sums, from, r->summed, &lent->page);
    buffer_unref(&lent->page);
    r->summed += f->len_elems;
    return ok;
}

bool sum_take(open_round *r, contribution *s, const frame *f, slice values)
{
    if (f->len_elems == 0)
        return true;
    if (can_be_the_sums(r, s, f, values))
        return make_the_sums(r, f, values);
    return s->holds ? hold(r, s, f, values)
                    : partial_sum_add(&r->sums, &r->summed, &round_shard(r)->tools,
                                      r->part->data->spec.reduce, s->cursor, f, values, s->weight);
}

bool sum_complete(open_round *r, const range *next)
{
    shard *s = round_shard(r);
    const update *u = &next->update;
    if (!array_provide(&r->sums, s->tools.pool, u->at))
        return false;
    /* The second pass of a clipped round finds its sums complete. */
    mirror *m = r->clipping && r->clipping->told ? NULL : s->config.mirror;
    size_t bytes = u->len * dtype_size(r->sums.dtype);
    if (m && m->take_sum(m, array_at(&r->sums, u->at), bytes))
        return true;
    if (next->input_count > 1 || next->only)
        s->tools.kernels->reduce(r->part->data->spec.reduce, r->sums.dtype,
                                 array_at(&r->sums, u->at), s->inputs, next->input_count, u->len);
    if (m)
        m->give_sum(m, array_at(&r->sums, u->at), bytes);
    return true;
}

bool sum_reduce(open_round *r, range *next)
{
    update *u = &next->update;
    if (!sum_complete(r, next))
        return false;
    u->gradient = array_slice(&r->sums, u->at, u->len);
    double divisor = (r->part->data->spec.reduce == REDUCE_MEAN ? next->weight : 1) *
                     (r->clipping ? r->clipping->divisor : 1);
    if (divisor != 1)
        round_shard(r)->tools.kernels->divide(r->sums.dtype, u->gradient.data, divisor, u->len);
    return true;
}
