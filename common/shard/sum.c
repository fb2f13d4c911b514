#include "shard/sum.h"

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

/* Adds a frame to the sums. Where it is the first to arrive it becomes them, if it can uncopied. */
static bool add(open_round *r, const contribution *s, const frame *f, slice values)
{
    const scratch *tools = &round_shard(r)->tools;
    reduce_op op = r->part->data->spec.reduce;
    gkv_dtype type = r->sums.dtype;
    uint64_t at = s->cursor;
    size_t len = f->len_elems, overlap = min_u64(r->summed - at, len);
    reduce_input incoming = {values.data, f->dtype, s->weight};
    r->summed = max_u64(r->summed, at + len);

    if (overlap == 0 && f->dtype == type) {
        if (!array_store(&r->sums, tools->pool, at, len, values))
            return false;
        incoming.data = array_at(&r->sums, at);
        if (s->weight != 1)
            tools->kernels->reduce(op, type, array_at(&r->sums, at), &incoming, 1, len);
        return true;
    }
    if (!array_provide(&r->sums, tools->pool, at))
        return false;
    if (overlap > 0) {
        reduce_input both[] = {{array_at(&r->sums, at), type, 1}, incoming};
        tools->kernels->reduce(op, type, array_at(&r->sums, at), both, 2, overlap);
    }
    if (overlap < len) {
        incoming.data = values.data + overlap * dtype_size(f->dtype);
        tools->kernels->reduce(op, type, array_at(&r->sums, at + overlap), &incoming, 1,
                               len - overlap);
    }
    return true;
}

bool sum_take(open_round *r, contribution *s, const frame *f, slice values)
{
    return f->len_elems == 0 || (s->holds ? hold(r, s, f, values) : add(r, s, f, values));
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
