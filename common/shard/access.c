#include "shard/access.h"

#include "shard/async.h"
#include "shard/contribute.h"
#include "shard/pin.h"
#include "shard/sum.h"

static gkv_status begin_set(message *m, waiter **out, fault *err)
{
    part *p = map_get(&m->job->parts, m->frame->key);
    if (!p || !waiter_find(p, WAIT_CREATE, m->from))
        p = part_find(m, err);
    if (!p)
        return err->status;
    if (m->frame->array >= ARRAY_COUNT || (m->frame->array != GKV_ARRAY_VALUE && !part_is_ready(p)))
        return fault_protocol(err, "a set of array %u of '%s'", m->frame->array, p->name);
    /* One value on its way fits into what is reserved for the accumulator. */
    uint64_t extra_bytes =
        waiter_find(p, WAIT_SET, NULL) ? p->data->len * dtype_size(p->data->spec.dtype) : 0;
    TRY(account_reserve(peer_account(m->from), MEMORY_WORKING, extra_bytes, err));
    waiter *w = waiter_new(WAIT_SET, m->from, p, m->frame);
    if (!w) {
        account_release(peer_account(m->from), MEMORY_WORKING, extra_bytes);
        return fault_no_memory(err);
    }
    w->set.value = (array){.len = p->data->len, .dtype = p->data->arrays[m->frame->array].dtype};
    w->set.reserved_bytes = extra_bytes;
    *out = w;
    return GKV_OK;
}

static gkv_status continue_set(message *m, waiter *w, fault *err)
{
    const frame *f = m->frame;
    part *p = w->part;
    if (w->set.whole || f->dtype != w->set.value.dtype || f->codec != CODEC_NONE)
        return fault_protocol(err, "values that do not fit key '%s'", p->name);
    TRY(part_check_range(p, f, w->set.cursor, err));
    slice values;
    TRY(message_values(m, &values, err));
    m->job->stats.plain_bytes_in += values.len;
    bool kept =
        array_store(&w->set.value, m->job->shard->tools.pool, w->set.cursor, f->len_elems, values);
    slice_drop(&values);
    w->set.cursor += f->len_elems;
    w->set.whole = w->set.cursor == p->data->len;
    return kept ? GKV_OK : fault_no_memory(err);
}

gkv_status handle_set(message *m, fault *err)
{
    part *p = map_get(&m->job->parts, m->frame->key);
    waiter *w = p ? waiter_find(p, WAIT_SET, m->from) : NULL;
    if (m->frame->flags & FLAG_FIRST && w)
        return fault_protocol(err, "two sets of '%s' at once", p->name);
    if (m->frame->flags & FLAG_FIRST)
        TRY(begin_set(m, &w, err));
    if (!w)
        return GKV_OK; /* the rest of a set that has been refused */
    gkv_status status = continue_set(m, w, err);
    if (status != GKV_OK)
        waiter_free(w);
    else if (w->set.whole)
        access_settle(w->part);
    return status;
}

static void install(waiter *w)
{
    part *p = w->part;
    part_note(p, (change){CHANGE_SET, .set = {w->asked.array, &w->set.value, w->asked.batch}});
    p->written_by = w->peer->write.serial;
    p->set_in_run = w->peer->run ? w->peer->run->id : 0;
    if (w->asked.array == GKV_ARRAY_VALUE)
        part_drop_packets(p);
    if (!p->data->ready && !p->data->home) {
        waiter_free(waiter_find(p, WAIT_CREATE, w->peer));
        part_note(p, (change){CHANGE_COMMIT});
    }
    frame reply = {FRAME_REPLY, .key = p->id, .version = p->data->version};
    outbox_add(&w->peer->out, &reply, NULL);
    waiter_free(w);
}

static bool is_fresh(const part *p)
{
    const job *j = p->job;
    LIST_EACH (peer, author, &j->writers, write.link)
        if (author->write.serial == p->written_by)
            return true;
    return list_empty(&j->writers) && j->slot.history.failed && p->set_in_run &&
           p->set_in_run == j->roster.last_run_id;
}

frame pull_header(const waiter *w)
{
    const part *p = w->part;
    const job *j = p->job;
    bool failed = (j->slot.history.failed || j->slot.totals.unfinished) && !job_live_run(j) &&
                  list_empty(&j->writers);
    return (frame){FRAME_RESULT,
                   .flags = (p->data->torn ? FLAG_TORN : 0) | (failed ? FLAG_FAILED : 0) |
                            (w->peer->version >= 2 && is_fresh(p) ? FLAG_FRESH : 0),
                   .key = p->id,
                   .version = p->data->version,
                   .batch = p->data->batch,
                   .priority = w->asked.priority};
}

static bool can_use_packets(const waiter *w)
{
    const part *p = w->part;
    bool has_base = w->asked.flags & FLAG_BASE && w->asked.version + 1 == p->data->version;
    return w->asked.array == GKV_ARRAY_VALUE && !list_empty(&p->packets) &&
           !w->peer->traits.plain && w->asked.offset == p->data->first &&
           w->pull.end == p->data->first + p->data->len &&
           (has_base || !spec_pulls_deltas(&p->data->spec));
}

static void send_values(const waiter *w, const frame *f, slice values, packing how)
{
    if (w->answer)
        pin_add(w->answer, f, values, how);
    else
        part_send(w->part, w->peer, f, values, how);
}

static void send_packets(const waiter *w)
{
    LIST_EACH (packet, kept, &w->part->packets, link) {
        frame f = kept->frame;
        f.version = w->part->data->version;
        f.batch = w->part->data->batch;
        f.priority = w->asked.priority;
        send_values(w, &f, slice_ref(kept->payload), (packing){0});
    }
}

static void send_pages(const waiter *w)
{
    part *p = w->part;
    const array *source = &p->data->arrays[w->asked.array];
    bool cast = w->asked.array == GKV_ARRAY_VALUE &&
                p->data->spec.consistency == CONSISTENCY_ASYNC && !p->data->exact &&
                !w->peer->observer;
    packing how = {cast ? p->data->spec.pull_codec : CODEC_NONE, p->data->spec.zstd};
    uint64_t at = w->asked.offset - p->data->first, end = w->pull.end - p->data->first;
    do {
        frame f = pull_header(w);
        f.dtype = (uint8_t)source->dtype;
        f.offset = p->data->first + at;
        f.len_elems = (uint32_t)(page_end(at, end) - at);
        slice values = f.len_elems ? array_slice(source, at, f.len_elems) : (slice){0};
        at += f.len_elems;
        f.flags |= at == end ? FLAG_LAST : 0;
        send_values(w, &f, values, how);
    } while (at < end);
}

static gkv_status send_array(waiter *w, fault *err)
{
    gkv_array which = w->asked.array;
    if (which != GKV_ARRAY_VALUE && !array_is_whole(&w->part->data->arrays[which]))
        return fault_set(err, GKV_E_DATA, "it has no array %u", which);
    if (w->peer->observer)
        TRY(pin_new(w->peer, w->part, &w->asked, 0, &w->answer, err));
    if (can_use_packets(w))
        send_packets(w);
    else
        send_pages(w);
    if (w->answer)
        pin_finish(w->answer, pull_header(w));
    w->answer = NULL;
    return GKV_OK;
}

static void answer_pull(waiter *w)
{
    fault why;
    if (send_array(w, &why) != GKV_OK)
        peer_refuse(w->peer, &w->asked, &why);
    waiter_free(w);
}

const part_kind tensor_kind = {NULL,       FRAME_PUSH,     false, take_values, close_ranges,
                               sum_reduce, sink_into_slot, false, answer_pull};

static void consider_pull(waiter *w)
{
    part *p = w->part;
    uint64_t version = p->data->version;
    bool patient = p->job->shard->now_us - w->since_us < w->pull.patience_us;
    if (part_in_flux(p) || async_holds_back(p, w->peer) ||
        (patient && version < max_u64(w->pull.least, w->pull.aim)))
        return;
    if (version >= w->pull.least) {
        p->kind->answer_pull(w);
        return;
    }
    frame f = pull_header(w);
    f.flags |= FLAG_LAST | FLAG_NOT_YET;
    outbox_add(&w->peer->out, &f, NULL);
    waiter_free(w);
}

static void serve_pulls(part *p)
{
    LIST_EACH (waiter, w, &p->waiters, in_part)
        if (w->kind == WAIT_PULL)
            consider_pull(w);
}

static waiter *find_whole_set(const part *p)
{
    LIST_EACH (waiter, w, &p->waiters, in_part)
        if (w->kind == WAIT_SET && w->set.whole)
            return w;
    return NULL;
}

void access_settle(part *p)
{
    serve_pulls(p);
    for (waiter *w; !part_in_flux(p) && (w = find_whole_set(p));) {
        install(w);
        serve_pulls(p);
    }
}

gkv_status pull_begin(peer *from, part *p, const frame *asked, const pull_request *request,
                      fault *err)
{
    if (waiter_find(p, WAIT_PULL, from))
        return fault_protocol(err, "two pulls of '%s' at once", p->name);
    waiter *w = waiter_new(WAIT_PULL, from, p, asked);
    if (!w)
        return fault_no_memory(err);
    w->pull = *request;
    consider_pull(w);
    return GKV_OK;
}

gkv_status handle_pull(message *m, fault *err)
{
    pull_request request;
    TRY(get_pull_request(&m->body, &request, err));
    part *p = part_find(m, err);
    if (!p)
        return err->status;
    uint64_t first = m->frame->offset;
    if (m->frame->array >= ARRAY_COUNT || first < p->data->first || first > request.end ||
        request.end > p->data->first + p->data->len)
        return fault_protocol(err, "a pull beyond this part of '%s'", p->name);
    return pull_begin(m->from, p, m->frame, &request, err);
}

void pulls_expire(job *j)
{
    if (j->shard->waiting_pulls == 0)
        return;
    LIST_EACH (waiter, w, &j->waiters, in_job)
        if (w->kind == WAIT_PULL)
            consider_pull(w);
}
