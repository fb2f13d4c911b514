#include "shard/part.h"

#include "shard/table.h"

#include <inttypes.h>

static pool *pool_of(const job *j)
{
    return j->shard->tools.pool;
}

part *part_new(job *j, uint64_t id, const char *name, bool is_key)
{
    size_t name_bytes = strlen(name) + 1;
    part *p = pool_alloc(pool_of(j), sizeof *p + name_bytes);
    if (!p || !map_put(&j->parts, id, p)) {
        pool_release(p);
        return NULL;
    }
    p->job = j;
    p->id = id;
    p->serial = ++j->next_serial;
    memcpy(p->name, name, name_bytes);
    list_init(&p->packets);
    list_init(&p->waiters);
    list_append(is_key ? &j->keys : &j->collectives, &p->link);
    return p;
}

gkv_dtype part_accumulator(const part *p)
{
    return p->collective.kind == COLLECTIVE_BROADCAST ? p->spec.dtype
                                                      : dtypes[p->spec.dtype].accumulator;
}

bool part_has_master(const part *p)
{
    bool coarse = p->spec.pull_codec != CODEC_NONE && p->spec.consistency == CONSISTENCY_SYNC;
    return p->spec.optimizer != OPTIMIZER_NONE && (coarse || part_accumulator(p) != p->spec.dtype);
}

static uint64_t bytes_needed(const part *p)
{
    const key_spec *spec = &p->spec;
    const run *r = job_live_run(p->job);
    uint64_t ranks = r ? r->size : 1;
    uint64_t wide_arrays = r && r->deterministic ? ranks : 1;
    wide_arrays += (uint64_t)__builtin_popcount(optimizer_states(spec->optimizer, p->hyper));
    wide_arrays += part_has_master(p) || codec_feeds_back(spec->pull_codec);
    uint64_t bytes_per_elem = wide_arrays * dtype_size(part_accumulator(p));
    if (!p->collective.kind)
        bytes_per_elem += dtype_size(spec->dtype) + (spec->pull_codec != CODEC_NONE ? 2 : 0);
    return p->len * bytes_per_elem + sizeof *p + strlen(p->name) + ranks * sizeof(contribution);
}

gkv_status part_reserve(part *p, fault *err)
{
    uint64_t needed = bytes_needed(p);
    if (needed > p->reserved_bytes)
        TRY(job_reserve(p->job, needed - p->reserved_bytes, err));
    else
        job_release(p->job, p->reserved_bytes - needed);
    p->reserved_bytes = needed;
    return GKV_OK;
}

gkv_status part_define(part *p, const key_spec *spec, uint64_t first, uint64_t len, fault *err)
{
    key_spec previous = p->spec;
    p->spec = *spec;
    p->first = first;
    p->len = len;
    memcpy(p->hyper, spec->hyper, sizeof p->hyper);
    bool made = !spec->dim || p->table || (p->table = table_new(p));
    if ((made ? part_reserve(p, err) : fault_no_memory(err)) != GKV_OK) {
        table_free(p->table);
        p->spec = previous;
        memcpy(p->hyper, previous.hyper, sizeof p->hyper);
        return err->status;
    }
    for (int i = 0; i < ARRAY_COUNT; i++) {
        p->arrays[i].len = len;
        p->arrays[i].dtype = i == GKV_ARRAY_VALUE ? spec->dtype : part_accumulator(p);
    }
    return GKV_OK;
}

void part_set_state(part *p, part_state state)
{
    if (!p->collective.kind && !is_state_key(p->name)) {
        int change = (state == PART_READY) - (p->state == PART_READY);
        p->job->stats.keys += (uint64_t)(change * p->home);
        p->job->stats.value_bytes += (uint64_t)change * p->len * dtype_size(p->spec.dtype);
    }
    p->state = state;
}

void part_drop_packets(part *p)
{
    for (packet *old; (old = LIST_POP(&p->packets, packet, link));) {
        slice_drop(&old->payload);
        pool_release(old);
    }
}

void part_empty(part *p)
{
    part_set_state(p, PART_WANTED);
    round_free(p->round);
    table_free(p->table);
    part_drop_packets(p);
    for (int i = 0; i < ARRAY_COUNT; i++)
        array_clear(&p->arrays[i]);
    job_release(p->job, p->reserved_bytes);
    p->reserved_bytes = 0;
}

void part_remove(part *p, const fault *why)
{
    LIST_EACH (waiter, w, &p->waiters, in_part) {
        if (w->kind != WAIT_CREATE)
            peer_refuse(w->peer, &w->asked, why);
        waiter_free(w);
    }
    part_empty(p);
    map_remove(&p->job->parts, p->id);
    list_remove(&p->link);
    pool_release(p);
}

void parts_remove(list *parts, const fault *why)
{
    LIST_EACH (part, p, parts, link)
        part_remove(p, why);
}

part *part_find(const message *m, fault *err)
{
    part *p = map_get(&m->job->parts, m->frame->key);
    if (p && p->state == PART_READY && p->birth == m->frame->birth && !p->collective.kind)
        return p;
    fault_format(err, GKV_E_NOT_FOUND, "it has been deleted, or this server has lost its part");
    return NULL;
}

uint32_t part_next_round(part *p)
{
    if (p->era != p->job->era) {
        p->era = p->job->era;
        p->rounds = 0;
        memset(p->configured_by, 0, sizeof p->configured_by);
    }
    return p->rounds;
}

bool part_in_flux(const part *p)
{
    return p->round && p->round->sealed;
}

gkv_status part_check_range(const part *p, const frame *f, uint64_t cursor, fault *err)
{
    uint64_t end = cursor + f->len_elems;
    bool whole_chunks = f->len_elems > 0 && f->len_elems % CODEC_CHUNK_ELEMS == 0;
    if (f->offset == p->first + cursor && end <= page_end(cursor, p->len) &&
        (whole_chunks || end == p->len))
        return GKV_OK;
    return fault_protocol(err, "%u elements of '%s' at %" PRIu64 ", where %" PRIu64 " is next",
                          f->len_elems, p->name, f->offset, p->first + cursor);
}

gkv_status message_values(message *m, slice *values, fault *err)
{
    const frame *f = m->frame;
    m->job->stats.wire_bytes_in += m->payload->len;
    if (f->codec != CODEC_NONE || f->flags & FLAG_ZSTD)
        return payload_decode(&m->job->shard->tools, f, *m->payload, NULL, values, err);
    *values = *m->payload;
    *m->payload = (slice){0};
    return GKV_OK;
}

void part_send(part *p, peer *to, const frame *f, slice values, packing how)
{
    p->job->stats.plain_bytes_out += f->len_elems * dtype_size(p->spec.dtype);
    how.zstd &= !to->local;
    outbox_add_values(&to->out, f, values, how);
}

waiter *waiter_new(waiter_kind kind, peer *from, part *p, const frame *asked)
{
    waiter *w = pool_alloc(pool_of(p->job), sizeof *w);
    if (!w)
        return NULL;
    w->kind = kind;
    w->peer = from;
    w->part = p;
    w->asked = *asked;
    w->since_us = p->job->shard->now_us;
    list_append(&p->waiters, &w->in_part);
    list_append(&p->job->waiters, &w->in_job);
    p->job->shard->waiting_pulls += kind == WAIT_PULL;
    return w;
}

waiter *waiter_find(const part *p, waiter_kind kind, const peer *from)
{
    LIST_EACH (waiter, w, &p->waiters, in_part)
        if (w->kind == kind && (!from || w->peer == from))
            return w;
    return NULL;
}

void waiter_free(waiter *w)
{
    job *j = w->part->job;
    if (w->kind == WAIT_SET) {
        array_clear(&w->set.value);
        job_release(j, w->set.reserved_bytes);
    }
    row_frames_drop(&w->rows, j);
    j->shard->waiting_pulls -= w->kind == WAIT_PULL;
    list_remove(&w->in_part);
    list_remove(&w->in_job);
    pool_release(w);
}

void waiters_forget(job *j, const peer *p)
{
    bool declaring = false;
    LIST_EACH (waiter, w, &j->waiters, in_job) {
        if (w->peer != p)
            continue;
        if (w->kind == WAIT_CREATE)
            part_empty(w->part);
        declaring |= w->kind == WAIT_CREATE || w->kind == WAIT_DECLARE;
        waiter_free(w);
    }
    if (declaring)
        waiters_reconsider(j);
}

void waiters_reconsider(job *j)
{
    LIST_EACH (part, p, &j->keys, link) {
        if (p->state == PART_WANTED)
            declarations_settle(p);
        else
            access_settle(p);
    }
}
