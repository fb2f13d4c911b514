#include "shard/sum.h"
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

bool sum_take(open_round *r, contribution *s, const frame *f, slice values)
{
    if (f->len_elems == 0)
        return true;
    return s->holds ? hold(r, s, f, values)
                    : partial_sum_add(&r->sums, &r->summed, &round_shard(r)->tools,
                                      r->part->data->spec.reduce, s->cursor, f, values, s->weight);
}

bool sum_reduce(open_round *r, range *next)
{
    shard *s = round_shard(r);
    update *u = &next->update;
    reduce_op op = r->part->data->spec.reduce;
    if (!array_provide(&r->sums, s->tools.pool, u->at))
        return false;
    u->gradient = array_slice(&r->sums, u->at, u->len);
    if (next->input_count > 1 || next->only)
        s->tools.kernels->reduce(op, r->sums.dtype, u->gradient.data, s->inputs, next->input_count,
                                 u->len);
    if (op == REDUCE_MEAN && next->weight != 1)
        s->tools.kernels->divide(r->sums.dtype, u->gradient.data, next->weight, u->len);
    return true;
}
