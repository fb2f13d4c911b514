#include "shard/gather.h"

#include "shard/answer.h"

#include <string.h>

static gkv_status provide_page(open_round *r, uint64_t at, fault *err)
{
    if (array_page(&r->sums, at))
        return GKV_OK;
    if (!array_provide(&r->sums, round_shard(r)->tools.pool, at))
        return fault_no_memory(err);
    memset(array_at(&r->sums, page_start(at)), 0,
           (page_end(at, r->sums.len) - page_start(at)) * dtype_size(r->sums.dtype));
    return GKV_OK;
}

gkv_status gather_take(open_round *r, contribution *s, message *m, fault *err)
{
    const frame *f = m->frame;
    const stored *data = r->part->data;
    uint64_t at = f->offset - data->first;
    if (f->offset < data->first || at >= data->len || at < r->closed ||
        (!(f->flags & FLAG_FIRST) && at != s->cursor) || f->len_elems == 0 ||
        f->len_elems > page_end(at, data->len) - at || f->dtype != r->sums.dtype ||
        f->len_elems * dtype_size(f->dtype) != m->payload->len)
        return fault_protocol(err, "values that do not fit gather '%s'", r->part->name);
    TRY(provide_page(r, at, err));
    memcpy(array_at(&r->sums, at), m->payload->data, m->payload->len);
    m->job->stats.wire_bytes_in += m->payload->len;
    m->job->stats.plain_bytes_in += m->payload->len;
    r->summed += f->len_elems;
    s->cursor = at + f->len_elems;
    s->done = f->flags & FLAG_LAST;
    return GKV_OK;
}

gkv_status gather_close(open_round *r, fault *err)
{
    r->orphaned = r->summed < r->sums.len;
    uint64_t until = r->closed + STEP_ELEMS;
    do {
        update u = {.at = r->closed, .len = page_end(r->closed, r->sums.len) - r->closed};
        TRY(provide_page(r, u.at, err));
        u.plain = array_slice(&r->sums, u.at, u.len);
        bool ok = round_answer(r, &u);
        slice_drop(&u.plain);
        if (!ok)
            return fault_no_memory(err);
        array_put(&r->sums, round_shard(r)->tools.pool, u.at, NULL);
        r->closed += u.len;
    } while (r->closed < min_u64(r->frontier, until));
    return r->closed < r->frontier ? GKV_E_PENDING : GKV_OK;
}
