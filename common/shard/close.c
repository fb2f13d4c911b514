/* Closing a sync round, range by range, as its frontier moves. */
#include "base/hash.h"
#include "base/text.h"
#include "shard/table.h"
#include "shard/update.h"

#include <inttypes.h>
#include <stdio.h>

static run *run_of(const open_round *r)
{
    return r->part->job->run;
}

static shard *shard_of(const open_round *r)
{
    return r->part->job->shard;
}

static bool is_ring_step(const open_round *r)
{
    return r->part->collective.kind && r->part->collective.pair[0] != RANK_ANY;
}

bool round_includes(const open_round *r, uint32_t rank)
{
    const uint32_t *pair = r->part->collective.pair;
    return !is_ring_step(r) || rank == pair[0] || rank == pair[1];
}

void round_name(const open_round *r, char *out, size_t out_bytes)
{
    part *p = r->part;
    if (p->collective.kind == COLLECTIVE_BARRIER)
        snprintf(out, out_bytes, "a barrier");
    else if (p->collective.kind)
        snprintf(out, out_bytes, "%s '%s'",
                 p->collective.kind == COLLECTIVE_BROADCAST ? "broadcast" : "allreduce", p->name);
    else if (p->spec.consistency == CONSISTENCY_ASYNC)
        snprintf(out, out_bytes, "'%s' with staleness=%" PRId64, p->name, p->spec.staleness);
    else
        snprintf(out, out_bytes, "'%s' round %u", p->name, part_next_round(p) + 1);
}

static gkv_status refuse_absence(const open_round *r, uint32_t rank, fault *err)
{
    char name[GKV_MAX_KEY_BYTES + 64];
    round_name(r, name, sizeof name);
    rank_text who = run_name(run_of(r), rank);
    if (run_of(r)->members[rank].state == MEMBER_LEFT)
        return fault_set(err, GKV_E_LOST,
                         "%s closed the job while others wait for it in %s: a rank that runs out "
                         "of data early should call drain",
                         who.text, name);
    return fault_set(err, GKV_E_LOST, "%s cannot do without %s, which no longer takes part", name,
                     who.text);
}

/* Finds how far the round can be closed. It is not `ready` until every rank that counts has begun.
 */
static gkv_status find_frontier(const open_round *r, bool *ready, uint64_t *frontier, fault *err)
{
    const run *team = run_of(r);
    const collective *c = &r->part->collective;
    bool anyone = false, everyone = true;
    *frontier = r->part->len;
    for (uint32_t rank = 0; rank < r->size; rank++) {
        const contribution *s = &r->contributions[rank];
        const member *m = &team->members[rank];
        anyone |= s->begun && m->state != MEMBER_LOST;
        if (s->done || !round_includes(r, rank))
            continue;
        if (member_counts(m)) {
            everyone &= s->begun && !r->part->table; /* whose rounds close all at once */
            *frontier = min_u64(*frontier, s->cursor);
        } else if (member_gone(m) && team->survives_loss) {
            continue;
        } else if (m->state == MEMBER_LEFT || is_ring_step(r) ||
                   (c->kind == COLLECTIVE_BROADCAST && rank == c->root)) {
            return refuse_absence(r, rank, err);
        }
    }
    *ready = everyone && (anyone || r->sealed);
    return GKV_OK;
}

void round_send_skipped(const open_round *r, peer *to, const writer *ranks)
{
    writer body = {.failed = ranks->failed};
    put_bytes(&body, ranks->data, ranks->len);
    outbox_add(&to->out, &(frame){FRAME_SKIPPED, .key = r->part->id}, &body);
}

/* The peer that waits for this share's answer, if any. */
static peer *listener(const open_round *r, uint32_t rank)
{
    return r->contributions[rank].begun ? run_of(r)->members[rank].peer : NULL;
}

static bool counts_in(const open_round *r, uint32_t rank)
{
    return r->contributions[rank].begun && run_of(r)->members[rank].state != MEMBER_LOST;
}

/* Settles what the first frames of all shares decide. */
static void seal(open_round *r)
{
    part *p = r->part;
    writer skippers = {0};
    bool first = true;
    for (uint32_t rank = 0; rank < r->size; rank++) {
        const contribution *s = &r->contributions[rank];
        if (!counts_in(r, rank))
            continue;
        if (s->flags & FLAG_SKIP) {
            r->skipped = true;
            put_u32(&skippers, rank);
        }
        p->batch = first ? s->batch : batch_group(s->batch) == batch_group(p->batch) ? p->batch : 0;
        first = false;
    }
    if (batch_group(p->batch) == 0)
        p->batch = (hash_u64(run_of(r)->epoch, run_of(r)->id) + part_next_round(p)) % BATCH_OF_SETS;
    for (uint32_t rank = 0; r->skipped && rank < r->size; rank++)
        if (listener(r, rank))
            round_send_skipped(r, listener(r, rank), &skippers);
    writer_fini(&skippers);

    unsigned states = optimizer_states(p->spec.optimizer, p->hyper);
    for (int i = 0; i < OPTIMIZER_MAX_STATES; i++)
        r->new_states |= states >> i & 1 && !p->arrays[GKV_ARRAY_STATE_0 + i].pages;
    r->base_version = p->version;
    r->sealed = true;
    run_blame(run_of(r), r->last_rank, r->next_to_last_began_us, r->last_began_us);
}

/* What goes into the next range to close. */
typedef struct range {
    uint64_t at, end;
    double weight;
    size_t input_count; /* in the shard's scratch */
    const held *only;   /* set if the one input is held values */
} range;

/* The range ends where any of its inputs does. Held values come in rank order. */
static range next_range(open_round *r, uint64_t frontier)
{
    reduce_input *inputs = shard_of(r)->inputs;
    range next = {.at = r->closed, .end = page_end(r->closed, frontier)};
    if (next.at < r->summed) {
        next.end = min_u64(next.end, r->summed);
        inputs[next.input_count++] = (reduce_input){array_at(&r->sums, next.at), r->sums.dtype, 1};
    }
    for (const contribution *s = r->contributions; s < r->contributions + r->size; s++) {
        if (s->weight == 0 || (s->cursor <= next.at && !s->done))
            continue;
        const held *h = s->first_held;
        next.weight += s->weight;
        next.end = min_u64(next.end, h ? h->end : s->cursor);
        if (!h)
            continue;
        next.only = next.input_count == 0 ? h : NULL;
        const uint8_t *values = h->values.data + (next.at - h->at) * dtype_size(h->dtype);
        inputs[next.input_count++] = (reduce_input){values, h->dtype, s->weight};
    }
    return next;
}

static bool reduce_and_update(open_round *r, const range *next, update *u)
{
    part *p = r->part;
    shard *s = shard_of(r);
    if (!r->updated) {
        r->updated = true;
        p->version++;
        p->steps++;
        part_drop_packets(p);
    }
    if (u->len == 0)
        return true;
    if (p->collective.kind == COLLECTIVE_BROADCAST && next->only) {
        u->plain = slice_ref(next->only->values);
        u->plain.data += (next->at - next->only->at) * dtype_size(p->spec.dtype);
        u->plain.len = u->len * dtype_size(p->spec.dtype);
        return true;
    }
    if (!array_provide(&r->sums, s->tools.pool, u->at))
        return false;
    u->gradient = array_slice(&r->sums, u->at, u->len);
    u->step = p->steps;
    u->new_states = r->new_states;
    u->continues_page = u->at != page_start(u->at);
    if (next->input_count > 1 || next->only)
        s->tools.kernels->reduce(p->spec.reduce, r->sums.dtype, u->gradient.data, s->inputs,
                                 next->input_count, u->len);
    if (p->spec.reduce == REDUCE_MEAN && next->weight != 1)
        s->tools.kernels->divide(r->sums.dtype, u->gradient.data, next->weight, u->len);
    bool ok = update_apply(p, u);
    slice_drop(&u->gradient);
    r->overflowed |= u->overflowed;
    return ok;
}

/* A key keeps its value. A collective to which nobody gave anything comes to zero. */
static bool leave_unchanged(const open_round *r, update *u)
{
    const part *p = r->part;
    if (u->len == 0)
        return true;
    if (!p->collective.kind) {
        u->plain = array_slice(&p->arrays[GKV_ARRAY_VALUE], u->at, u->len);
        return true;
    }
    if (!slice_new(shard_of(r)->tools.pool, u->len * dtype_size(p->spec.dtype), &u->plain))
        return false;
    memset(u->plain.data, 0, u->plain.len);
    return true;
}

static bool keep_packet(part *p, const frame *f, slice payload)
{
    packet *kept = pool_alloc(p->job->shard->tools.pool, sizeof *kept);
    if (!kept)
        return false;
    kept->frame = *f;
    kept->frame.flags &= ~(uint32_t)FLAG_OVERFLOW;
    kept->payload = slice_ref(payload);
    list_append(&p->packets, &kept->link);
    return true;
}

/* Everyone shares one encoding of the result, but for those who cannot use it. */
static bool answer(open_round *r, update *u)
{
    part *p = r->part;
    bool last = u->at + u->len == p->len;
    uint32_t ending = last ? FLAG_LAST | (r->orphaned ? FLAG_ORPHAN : 0) : 0;
    frame plain = {FRAME_RESULT,
                   (uint8_t)p->spec.dtype,
                   .flags = ending | (u->overflowed ? FLAG_OVERFLOW : 0),
                   .len_elems = (uint32_t)u->len,
                   .key = p->id,
                   .offset = p->first + u->at,
                   .version = p->version};
    frame shared = plain;
    slice payload = slice_ref(u->packed.data ? u->packed : u->plain);
    if (u->packed.data) {
        shared.dtype = u->packed_as.dtype;
        shared.codec = u->packed_as.codec;
        shared.flags |= u->packed_as.flags;
    }
    if (p->spec.zstd)
        payload_compress(&shard_of(r)->tools, &shared, &payload);

    for (uint32_t rank = 0; rank < r->size; rank++) {
        const contribution *s = &r->contributions[rank];
        peer *to = listener(r, rank);
        bool has_base = s->flags & FLAG_BASE && s->base_version == r->base_version;
        plain.priority = shared.priority = s->priority;
        if (!to || (!(s->flags & FLAG_WANT) && !last))
            continue;
        if (!(s->flags & FLAG_WANT))
            outbox_add(&to->out,
                       &(frame){FRAME_RESULT, .flags = ending | (r->overflowed ? FLAG_OVERFLOW : 0),
                                .key = p->id, .version = p->version},
                       NULL);
        else if (to->local || (shared.flags & FLAG_DELTA && !has_base))
            part_send(p, to, &plain, slice_ref(u->plain), (packing){.zstd = p->spec.zstd});
        else
            part_send(p, to, &shared, slice_ref(payload), (packing){0});
    }
    bool keeps = r->updated && p->spec.pull_codec != CODEC_NONE && !p->collective.kind;
    bool ok = !keeps || keep_packet(p, &shared, payload);
    slice_drop(&payload);
    return ok;
}

static void release_closed(open_round *r)
{
    for (contribution *s = r->contributions; s < r->contributions + r->size; s++) {
        held *h = s->first_held;
        if (h && h->end == r->closed) {
            s->first_held = h->next;
            slice_drop(&h->values);
            pool_release(h);
        }
    }
    if (r->closed > 0 && r->sums.pages && r->closed == page_end(r->closed - 1, r->part->len))
        array_put(&r->sums, shard_of(r)->tools.pool, r->closed - 1, NULL);
}

static bool close_range(open_round *r, uint64_t frontier)
{
    range next = next_range(r, frontier);
    update u = {.at = next.at, .len = next.end - next.at};
    const collective *c = &r->part->collective;
    r->orphaned = c->kind == COLLECTIVE_BROADCAST && !r->contributions[c->root].done &&
                  member_gone(&run_of(r)->members[c->root]);
    bool ok =
        r->skipped || next.weight == 0 ? leave_unchanged(r, &u) : reduce_and_update(r, &next, &u);
    ok = ok && answer(r, &u);
    slice_drop(&u.plain);
    slice_drop(&u.packed);
    r->closed = next.end;
    release_closed(r);
    return ok;
}

static void count(const open_round *r)
{
    job_stats *stats = &r->part->job->stats;
    stats->overflowed_rounds += r->overflowed;
    if (!r->part->home)
        return;
    uint64_t took_us = shard_of(r)->now_us - r->opened_us;
    size_t bucket = 0;
    for (uint64_t bound_us = 100; took_us > bound_us && bucket + 1 < LATENCY_BUCKETS; bound_us *= 4)
        bucket++;
    stats->rounds++;
    stats->skipped_rounds += r->skipped;
    stats->latency[bucket]++;
    stats->latency_sum_us += took_us;
}

static void finish(open_round *r)
{
    part *p = r->part;
    count(r);
    round_free(r);
    if (!p->collective.kind) {
        p->rounds = part_next_round(p) + 1;
        memset(p->configured_by, 0, sizeof p->configured_by);
        access_settle(p);
    } else if (!p->arrays[GKV_ARRAY_RESIDUAL].pages) {
        part_remove(p, NULL);
    }
}

gkv_status round_advance(open_round *r, fault *err)
{
    bool ready = false;
    uint64_t frontier;
    TRY(find_frontier(r, &ready, &frontier, err));
    if (!ready || (frontier == r->closed && frontier < r->part->len))
        return GKV_OK;
    if (!r->sealed)
        seal(r);
    if (r->part->table && !r->skipped)
        TRY(table_update(r->part, r->contributions, r->size, r->part->steps + 1, &r->overflowed,
                         err));
    do {
        if (!close_range(r, frontier))
            return fault_set(err, GKV_E_MEMORY, "a server ran out of memory for '%s'",
                             r->part->name);
    } while (r->closed < frontier);
    if (r->closed == r->part->len)
        finish(r);
    return GKV_OK;
}

gkv_status rounds_reconsider(job *j, fault *err)
{
    LIST_EACH (open_round, r, &j->rounds, link)
        if (r->part->spec.consistency == CONSISTENCY_SYNC)
            TRY(round_advance(r, err));
    return GKV_OK;
}

void rounds_abandon(job *j)
{
    LIST_EACH (open_round, r, &j->rounds, link) {
        part *p = r->part;
        if (r->updated) {
            p->torn = true;
            part_drop_packets(p);
        }
        round_free(r);
        access_settle(p);
    }
    j->era++;
}

/* Under async, those are missing who hold the foremost rank back. */
static bool is_missing(const open_round *r, uint32_t rank, uint64_t most_pushes)
{
    const key_spec *spec = &r->part->spec;
    if (!member_counts(&run_of(r)->members[rank]) || !round_includes(r, rank))
        return false;
    if (spec->consistency == CONSISTENCY_SYNC)
        return !r->contributions[rank].done;
    return spec->staleness != STALENESS_UNBOUNDED &&
           r->contributions[rank].pushes + (uint64_t)spec->staleness < most_pushes;
}

bool round_explain(const open_round *r, stall *out)
{
    part *p = r->part;
    bool sync = p->spec.consistency == CONSISTENCY_SYNC;
    const waiter *puller = waiter_find(p, WAIT_PULL, NULL);
    if (!sync && !puller)
        return false;
    uint64_t most_pushes = 0;
    bool all_begun = true;
    for (uint32_t rank = 0; rank < r->size; rank++) {
        most_pushes = max_u64(most_pushes, r->contributions[rank].pushes);
        all_begun &= !sync || !is_missing(r, rank, 0) || r->contributions[rank].begun;
    }
    const char *key = p->collective.kind == COLLECTIVE_BARRIER ? "barrier" : p->name;
    uint64_t number = p->collective.kind ? 0 : sync ? part_next_round(p) + 1 : most_pushes;
    stall_init(out, key, number, sync ? r->opened_us : puller->since_us);
    for (uint32_t rank = 0; rank < r->size; rank++)
        if (is_missing(r, rank, most_pushes) && (all_begun || !r->contributions[rank].begun))
            out->missing[out->missing_count++] = rank;
    char name[GKV_MAX_KEY_BYTES + 64];
    round_name(r, name, sizeof name);
    const char *deed = !sync                ? "caught up"
                       : all_begun          ? "finished sending it"
                       : p->collective.kind ? "called it"
                                            : "pushed it";
    stall_word(out, run_of(r), name, deed);
    return out->missing_count > 0;
}
