#include "worker/merge.h"

#include "base/hash.h"
#include "slot/partial_sum.h"
#include "worker/key.h"

#include <string.h>

typedef struct inflow {
    struct merge *merge;
    uint32_t rank, leg;
    bool offered, gives, takes;
    int32_t priority;
    uint64_t cursor;
} inflow;

typedef struct merge {
    worker *worker;
    list link;
    uint64_t name;       /* of its strand */
    struct merge *later; /* that waits for the same strand */
    uint32_t drains;     /* that its inflows have had before it */
    consignment what;
    slice opening;
    frame header;  /* sums up the offers */
    bool disputed; /* the ranks' calls differ, which the shard is about to report */
    bool last;     /* its sum goes to the shard, and not to another relay */
    bool dry;

    array sums;
    uint64_t summed;
    flow onward;
    uint64_t ready, sent, received; /* of the strand's elements */
    bool sending, receiving;

    uint32_t inflow_count;
    inflow inflows[];
} merge;

static uint64_t inflow_name(uint32_t rank, uint32_t leg)
{
    return hash_u64((uint64_t)rank << 32 | leg, 0);
}

static void merge_free(merge *m)
{
    if (m->onward.leg)
        relay_forget_leg(&m->onward);
    list_remove(&m->link);
    array_clear(&m->sums);
    slice_drop(&m->opening);
    pool_release(m);
}

void merges_free(relay *r)
{
    if (!r)
        return;
    LIST_EACH (merge, m, &r->waiting, link)
        merge_free(m);
    LIST_EACH (merge, m, &r->under_way, link)
        merge_free(m);
}

static void free_if_over(merge *m)
{
    if (!m->sending && !m->receiving)
        merge_free(m);
}

/* ---- Sending the sum on ---- */

/* A codec takes the weighted mean, so that its range and its threshold mean what they do for one
 * rank. */
static bool sends_mean(const merge *m)
{
    return m->what.codec.id != CODEC_NONE &&
           (m->what.reduce == REDUCE_SUM || m->what.reduce == REDUCE_MEAN);
}

/* The residual is kept as if this rank alone owed it, so that a checkpoint suits any hosts. */
static bool encode_with_feedback(merge *m, frame *f, slice *values)
{
    worker *w = m->worker;
    const kernels *loops = w->tools.kernels;
    key *k = key_obtain(w, f->key);
    if (k && k->birth && k->birth != f->birth)
        return true; /* this rank drains, and knows an earlier key of that name */
    float *residual = k ? key_residual(k, m->what.total) : NULL;
    if (!residual)
        return false;
    residual += f->offset;
    double ranks =
        m->last && m->what.everyone ? w->size : group_size(&w->relay->hosts, w->relay->group);
    loops->divide(GKV_DTYPE_F32, residual, ranks, f->len_elems);
    bool ok = payload_encode(&w->tools, f, values, &m->what.codec, residual);
    loops->reduce(REDUCE_SUM, GKV_DTYPE_F32, residual,
                  &(reduce_input){residual, GKV_DTYPE_F32, ranks}, 1, f->len_elems);
    return ok;
}

static bool encode(merge *m, frame *f, slice *values)
{
    scratch *tools = &m->worker->tools;
    if (sends_mean(m))
        tools->kernels->divide(f->dtype, values->data, f->weight, f->len_elems);
    if (codec_feeds_back(m->what.codec.id)
            ? !encode_with_feedback(m, f, values)
            : !payload_encode(tools, f, values, &m->what.codec, NULL))
        return false;
    if (m->what.zstd)
        payload_compress(tools, f, values);
    return true;
}

static frame onward_header(const merge *m, uint8_t type)
{
    const strand *s = &m->what.strand;
    frame f = m->header;
    f.type = type;
    f.leg = m->onward.leg;
    f.bundle = bundle_pair(m->what.everyone ? s->index : m->worker->relay->group, s->count);
    f.flags |= m->sent == 0 ? FLAG_FIRST : 0;
    return f;
}

static flow_state next_of_sum(flow *l, frame *f, slice *payload)
{
    merge *m = CONTAINER_OF(l, merge, onward);
    const strand *s = &m->what.strand;
    *f = onward_header(m, m->last ? FRAME_BUNDLE : FRAME_SHARE);
    f->weight = sends_mean(m) ? f->weight : 1;
    f->dtype = (uint8_t)m->sums.dtype;
    f->offset = m->what.first + strand_at(s, m->sent);
    f->len_elems = (uint32_t)min_u64(min_u64(m->ready - m->sent, strand_run(s, m->sent)),
                                     link_frame_elems(l, f->dtype, &m->what.codec));
    *payload = array_slice(&m->sums, m->sent, f->len_elems);
    m->sent += f->len_elems;
    if (m->sent == page_end(m->sent - 1, m->sums.len))
        array_put(&m->sums, m->worker->tools.pool, m->sent - 1, NULL);
    if (!encode(m, f, payload))
        worker_fail(m->worker, &(fault){GKV_E_MEMORY, "out of memory"}, 0);
    m->dry = m->sent == m->ready;
    return m->sent == m->sums.len ? FLOW_OVER : m->dry ? FLOW_DRY : FLOW_GOING;
}

static void sum_sent(flow *l)
{
    merge *m = CONTAINER_OF(l, merge, onward);
    m->sending = false;
    free_if_over(m);
}

static bool runs_ahead(const flow *l)
{
    const merge *m = CONTAINER_OF(l, merge, onward);
    return strand_runs_ahead(&m->what.strand, m->sent, m->received,
                             link_lead_elems(l, m->sums.dtype, &m->what.codec));
}

static void send_what_is_ready(merge *m)
{
    if (!m->sending)
        return;
    m->ready = m->sums.len;
    for (inflow *in = m->inflows; in < m->inflows + m->inflow_count; in++)
        if (in->gives)
            m->ready = min_u64(m->ready, in->cursor);
    if (m->dry && m->ready > m->sent) {
        m->dry = false;
        link_send(&m->onward, m->header.priority);
    }
}

/* ---- Handing the results back, as they came ---- */

static bool comes_next(const merge *m, const frame *f, uint64_t cursor)
{
    const strand *s = &m->what.strand;
    return f->offset == m->what.first + strand_at(s, cursor) && f->len_elems > 0 &&
           f->len_elems <= strand_run(s, cursor);
}

static gkv_status take_result(flow *l, const frame *f, slice payload, fault *err)
{
    merge *m = CONTAINER_OF(l, merge, onward);
    if (!m->receiving || !comes_next(m, f, m->received))
        return fault_protocol(err, "a result that does not fit what was relayed");
    slice kept = slice_ref(payload);
    if (!kept.owner && !slice_copy(m->worker->tools.pool, payload.data, payload.len, &kept))
        return fault_no_memory(err);

    frame copy = *f;
    for (inflow *in = m->inflows; in < m->inflows + m->inflow_count; in++) {
        copy.leg = in->leg;
        copy.priority = in->priority;
        if (in->takes)
            outbox_add_values(&relay_link(m->worker, in->rank)->out, &copy, slice_ref(kept),
                              (packing){0});
    }
    slice_drop(&kept);
    m->received += f->len_elems;
    m->receiving = m->received < m->sums.len;
    link_nudge(l);
    free_if_over(m);
    return GKV_OK;
}

static const flow_ops sum_flow = {next_of_sum, sum_sent, runs_ahead, NULL, take_result};

/* ---- Setting out ---- */

/* A shard expects to hear only of a merge that gives or takes something, and a relay of any. */
static void announce(merge *m)
{
    outbox *out = &m->onward.link->out;
    writer body = {0};
    if (!m->last) {
        put_consignment(&body, &m->what);
        put_bytes(&body, m->opening.data, m->opening.len);
        frame f = onward_header(m, FRAME_OFFER);
        outbox_add(out, &f, &body);
        return;
    }
    if (m->opening.len > 0 && (m->sending || m->receiving)) {
        put_bytes(&body, m->opening.data, m->opening.len);
        uint32_t flags = FLAG_RELAYED | (m->what.first == 0 ? FLAG_HOME : 0);
        outbox_add(out, &(frame){FRAME_OPEN, .flags = flags, .key = m->header.key}, &body);
    }
    if (!m->sending && m->receiving) {
        frame f = onward_header(m, FRAME_BUNDLE);
        outbox_add(out, &f, NULL);
    }
}

static bool stop_waiting(relay *r, merge *m)
{
    list_remove(&m->link);
    list_append(&r->under_way, &m->link);
    merge *before = map_get(&r->waiting_by_strand, m->name);
    if (before == m) {
        map_remove(&r->waiting_by_strand, m->name);
        return !m->later || map_put(&r->waiting_by_strand, m->name, m->later);
    }
    while (before->later != m)
        before = before->later;
    before->later = m->later;
    return true;
}

/* May free it. */
static gkv_status set_out_if_complete(merge *m, fault *err)
{
    worker *w = m->worker;
    relay *r = w->relay;
    for (inflow *in = m->inflows; in < m->inflows + m->inflow_count; in++)
        if (m->disputed || (!in->offered && r->drains[in->rank] <= m->drains))
            return GKV_OK;

    uint32_t summer = group_rank(&r->hosts, m->what.turn % r->hosts.groups, m->what.turn);
    m->onward = (flow){&sum_flow, m->last ? w->links[m->what.shard] : r->links[summer],
                       .pace = (float)m->what.pace};
    if (!stop_waiting(r, m) || !relay_number_leg(&m->onward))
        return fault_no_memory(err);
    m->sending = m->dry = !(m->header.flags & FLAG_EMPTY);
    m->receiving = m->header.flags & FLAG_WANT;
    announce(m);
    send_what_is_ready(m);
    free_if_over(m);
    return GKV_OK;
}

gkv_status merges_reconsider(worker *w, fault *err)
{
    LIST_EACH (merge, m, &w->relay->waiting, link)
        TRY(set_out_if_complete(m, err));
    return GKV_OK;
}

/* ---- Offers and their values ---- */

static merge *merge_new(worker *w, const consignment *what, const frame *f)
{
    const relay *r = w->relay;
    bool last = !what->everyone || what->turn % r->hosts.groups == r->group;
    uint32_t members = group_size(&r->hosts, r->group),
             groups = last && what->everyone ? r->hosts.groups : 0;
    merge *m = pool_alloc(w->tools.pool, sizeof *m + (members + groups) * sizeof(inflow));
    if (!m || (what->opening.len > 0 &&
               !slice_copy(w->tools.pool, what->opening.data, what->opening.len, &m->opening))) {
        pool_release(m);
        return NULL;
    }
    m->worker = w;
    m->what = *what;
    m->last = last;
    m->header = (frame){.epoch = f->epoch,
                        .flags = FLAG_EMPTY,
                        .key = f->key,
                        .birth = f->birth,
                        .priority = f->priority};
    m->sums = (array){.len = strand_len(&what->strand), .dtype = dtypes[what->dtype].accumulator};
    for (uint32_t i = 0; i < members; i++)
        m->inflows[m->inflow_count++] = (inflow){m, group_rank(&r->hosts, r->group, i)};
    for (uint32_t group = 0; group < groups; group++)
        if (group != r->group)
            m->inflows[m->inflow_count++] = (inflow){m, group_rank(&r->hosts, group, what->turn)};
    list_append(&w->relay->waiting, &m->link);
    return m;
}

static inflow *find_inflow(merge *m, uint32_t rank)
{
    for (inflow *in = m->inflows; in < m->inflows + m->inflow_count; in++)
        if (in->rank == rank)
            return in;
    return NULL;
}

/* The oldest of that strand that still lacks the rank's offer, or a new one. A rank can be a round
 * ahead of another's offer of nothing, which no shard waits for. NULL when out of memory. */
static merge *find_merge(worker *w, uint32_t rank, const consignment *what, const frame *f)
{
    relay *r = w->relay;
    uint64_t name = hash_u64((uint64_t)what->shard << 32 | what->strand.index, f->key);
    merge *before = NULL, *m = map_get(&r->waiting_by_strand, name);
    for (; m; before = m, m = m->later) {
        const inflow *in = find_inflow(m, rank);
        if (m->drains == r->drains[rank] && in && !in->offered)
            return m;
    }
    if (!(m = merge_new(w, what, f)))
        return NULL;
    m->name = name;
    m->drains = r->drains[rank];
    if (before)
        before->later = m;
    else if (!map_put(&r->waiting_by_strand, name, m))
        return NULL;
    return m;
}

static bool agrees(const merge *m, const consignment *what, const frame *f)
{
    const consignment *ours = &m->what;
    return what->first == ours->first && what->total == ours->total &&
           what->strand.part_len == ours->strand.part_len &&
           what->strand.count == ours->strand.count && what->turn == ours->turn &&
           what->dtype == ours->dtype && what->reduce == ours->reduce && what->call == ours->call &&
           f->birth == m->header.birth;
}

static void add_offer(merge *m, const inflow *in, const consignment *what, const frame *f)
{
    frame *all = &m->header;
    const codec_params *codec = &m->what.codec;
    if (in->gives && all->flags & FLAG_EMPTY)
        m->what.codec = what->codec;
    /* Each rank chooses a collective's codec for itself, and gets no other. */
    else if (in->gives &&
             (what->codec.id != codec->id || what->codec.threshold != codec->threshold ||
              what->codec.ratio != codec->ratio))
        m->what.codec = (codec_params){0};
    if (in->gives) {
        all->flags &= ~(uint32_t)FLAG_EMPTY;
        all->weight += f->weight;
    }
    /* Results can be changes only if all who take them have the same version. */
    if (in->takes && !(all->flags & FLAG_WANT)) {
        all->flags |= f->flags & (FLAG_WANT | FLAG_BASE);
        all->version = f->version;
    } else if (in->takes && (!(f->flags & FLAG_BASE) || f->version != all->version)) {
        all->flags &= ~(uint32_t)FLAG_BASE;
    }
    all->priority = f->priority > all->priority ? f->priority : all->priority;
}

gkv_status merge_take_offer(worker_link *c, const frame *f, slice payload, fault *err)
{
    worker *w = c->worker;
    relay *r = w->relay;
    consignment what;
    reader body = reader_of(payload.data, payload.len);
    TRY(get_consignment(&body, &what, err));
    uint64_t name = inflow_name(c->rank, f->leg);
    if (what.shard >= w->shard_count || (what.everyone ? !r->sums_first : what.strand.count > 1) ||
        map_get(&r->inflows, name))
        return fault_protocol(err, "an offer that does not fit the run");

    merge *m = find_merge(w, c->rank, &what, f);
    if (!m)
        return fault_no_memory(err);
    inflow *in = find_inflow(m, c->rank);
    if (!in)
        return fault_protocol(err, "an offer to the wrong relay");
    *in = (inflow){
        m, c->rank, f->leg, true, !(f->flags & FLAG_EMPTY), f->flags & FLAG_WANT, f->priority};
    if (in->gives && !map_put(&r->inflows, name, in))
        return fault_no_memory(err);
    m->disputed |= !agrees(m, &what, f);
    add_offer(m, in, &what, f);
    return set_out_if_complete(m, err);
}

gkv_status merge_take_share(worker_link *c, const frame *f, slice payload, fault *err)
{
    worker *w = c->worker;
    uint64_t name = inflow_name(c->rank, f->leg);
    inflow *in = map_get(&w->relay->inflows, name);
    merge *m = in ? in->merge : NULL;
    if (m && m->disputed)
        return GKV_OK;
    if (!m || !comes_next(m, f, in->cursor) ||
        (f->dtype != m->what.dtype && f->dtype != m->sums.dtype) ||
        (f->len_elems % CODEC_CHUNK_ELEMS != 0 && in->cursor + f->len_elems != m->sums.len))
        return fault_protocol(err, "values that do not fit an offer");

    slice values = payload; /* with no reference of its own, so that it can become a page */
    bool packed = f->codec != CODEC_NONE || f->flags & FLAG_ZSTD;
    if (packed)
        TRY(payload_decode(&w->tools, f, payload, NULL, &values, err));
    bool ok = partial_sum_add(&m->sums, &m->summed, &w->tools, m->what.reduce, in->cursor, f,
                              values, f->weight);
    if (packed)
        slice_drop(&values);
    if (!ok)
        return fault_no_memory(err);

    in->cursor += f->len_elems;
    if (in->cursor == m->sums.len)
        map_remove(&w->relay->inflows, name);
    send_what_is_ready(m);
    return GKV_OK;
}
