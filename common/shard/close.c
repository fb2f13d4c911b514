#include "shard/close.h"

#include "base/hash.h"
#include "shard/access.h"
#include "shard/answer.h"
#include "shard/async.h"
#include "shard/clip.h"

#include <string.h>

static gkv_status refuse_absence(const open_round *r, uint32_t rank, fault *err)
{
    char name[GKV_MAX_KEY_BYTES + 64];
    round_name(r, name, sizeof name);
    rank_text who = run_name(round_run(r), rank);
    if (round_run(r)->members[rank].state == MEMBER_LEFT)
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
    const run *team = round_run(r);
    const collective *c = &r->part->data->collective;
    bool anyone = false, everyone = true;
    *frontier = r->part->data->len;
    for (uint32_t rank = 0; rank < r->size; rank++) {
        const contribution *s = &r->contributions[rank];
        const member *m = &team->members[rank];
        anyone |= round_counts(r, rank);
        if (s->done || !round_includes(r, rank))
            continue;
        if (member_counts(m)) {
            everyone &= s->begun && r->part->data->len > 0; /* or it closes all at once */
            *frontier = min_u64(*frontier, s->cursor);
        } else if (member_gone(m) && team->survives_loss) {
            continue;
        } else if (m->state == MEMBER_LEFT || round_is_pairwise(r) ||
                   (r->part->kind->has_root && rank == c->root)) {
            return refuse_absence(r, rank, err);
        }
    }
    EACH_BUNDLE(b, r)
    {
        if (bundle_counts(b)) {
            everyone &= b->values.begun;
            *frontier = min_u64(*frontier, b->values.cursor);
        }
    }
    *ready = everyone && (anyone || r->sealed);
    return GKV_OK;
}

/* Ranks that once made other batches count a group's writes apart. The lowest count is the one that
 * goes on growing when some of them drop out. */
static uint64_t common_tag(uint64_t a, uint64_t b)
{
    if (batch_group(a) != batch_group(b))
        return 0;
    return (b - a) % BATCH_OF_SETS < BATCH_OF_SETS / 2 ? a : b;
}

/* Settles what the first frames of all shares decide. */
static void seal(open_round *r)
{
    part *p = r->part;
    writer skippers = {0};
    bool first = true;
    uint64_t batch = p->data->batch;
    for (uint32_t rank = 0; rank < r->size; rank++) {
        const contribution *s = &r->contributions[rank];
        if (!round_counts(r, rank))
            continue;
        if (s->flags & FLAG_SKIP) {
            r->skipped = true;
            put_u32(&skippers, rank);
        }
        batch = first ? s->batch : common_tag(batch, s->batch);
        first = false;
    }
    if (batch_group(batch) == 0)
        batch =
            (hash_u64(round_run(r)->epoch, round_run(r)->id) + part_next_round(p)) % BATCH_OF_SETS;
    part_note(p, (change){CHANGE_TAG, .batch = batch});
    for (uint32_t rank = 0; r->skipped && rank < r->size; rank++)
        if (round_listener(r, rank))
            round_send_skipped(r, round_listener(r, rank), &skippers);
    writer_fini(&skippers);

    unsigned states = optimizer_states(p->data->spec.optimizer, p->data->hyper);
    for (int i = 0; i < OPTIMIZER_MAX_STATES; i++)
        r->new_states |= states >> i & 1 && !p->data->arrays[GKV_ARRAY_STATE_0 + i].pages;
    r->base_version = p->data->version;
    r->sealed = true;
    round_run(r)->clipped_rounds += r->clipping != NULL;
    run_blame(round_run(r), r->last_rank, r->next_to_last_began_us, r->last_began_us);
}

/* ---- Ranges ---- */

/* Ends the range where the contribution's values do, and makes them an input if they are held. */
static void draw_on(open_round *r, const contribution *s, range *next)
{
    const held *h = s->first_held;
    uint64_t at = next->update.at, end = !h ? s->cursor : h->at > at ? h->at : h->end;
    next->update.len = min_u64(next->update.len, end - at);
    if (!h || h->at > at)
        return;
    next->only = next->input_count == 0 ? h : NULL;
    const uint8_t *values = h->debt ? NULL : h->values.data + (at - h->at) * dtype_size(h->dtype);
    round_shard(r)->inputs[next->input_count++] = (reduce_input){values, h->dtype, s->weight};
}

range range_at(open_round *r, uint64_t at)
{
    range next = {.update = {.at = at, .len = page_end(at, r->frontier) - at}};
    if (at < r->summed) {
        next.update.len = min_u64(next.update.len, r->summed - at);
        round_shard(r)->inputs[next.input_count++] =
            (reduce_input){array_at(&r->sums, at), r->sums.dtype, 1};
    }
    for (const contribution *s = r->contributions; s < r->contributions + r->size; s++) {
        if (s->weight == 0 || (s->cursor <= at && !s->done))
            continue;
        next.weight += s->weight;
        draw_on(r, s, &next);
    }
    EACH_BUNDLE(b, r)
    {
        if (!b->values.begun)
            continue;
        next.update.len = min_u64(next.update.len, stripe_end(&b->strand, at) - at);
        draw_on(r, &b->values, &next);
    }
    mirror *m = round_shard(r)->config.mirror;
    if (m && part_sums(r->part))
        m->range(m, r->part->id, at, &next.update.len);
    return next;
}

gkv_status sink_into_slot(open_round *r, range *next, fault *err)
{
    update *u = &next->update;
    u->step = r->part->data->steps;
    u->new_states = r->new_states;
    u->continues_page = u->at != page_start(u->at);
    TRY(part_apply(r->part, (change){CHANGE_UPDATE, .update = u}, err));
    r->overflowed |= u->overflowed;
    return GKV_OK;
}

/* A key keeps its value. A collective to which nobody gave anything comes to zero. */
static bool leave_unchanged(const open_round *r, update *u)
{
    const part *p = r->part;
    if (u->len == 0)
        return true;
    if (part_is_key(p)) {
        u->plain = array_slice(&p->data->arrays[GKV_ARRAY_VALUE], u->at, u->len);
        return true;
    }
    if (!slice_new(round_shard(r)->tools.pool, u->len * dtype_size(p->data->spec.dtype), &u->plain))
        return false;
    memset(u->plain.data, 0, u->plain.len);
    return true;
}

gkv_status range_check(const open_round *r, const range *next, fault *err)
{
    if (next->input_count == 0 && next->update.len > 0)
        return fault_protocol(err, "values of '%s' that no relay has brought", r->part->name);
    return GKV_OK;
}

static gkv_status make_result(open_round *r, range *next, fault *err)
{
    part *p = r->part;
    if (r->skipped || next->weight == 0)
        return leave_unchanged(r, &next->update) ? GKV_OK : stored_no_memory(r->part->data, err);
    TRY(range_check(r, next, err));
    if (!r->updated) {
        part_note(p, (change){CHANGE_COUNT, .counts = {1, 1}});
        part_drop_packets(p);
        r->updated = true;
    }
    if (next->update.len == 0)
        return GKV_OK;
    return p->kind->reduce(r, next) ? p->kind->sink(r, next, err)
                                    : stored_no_memory(r->part->data, err);
}

static void release_held(contribution *s, uint64_t closed)
{
    for (held *h; (h = s->first_held) && h->end <= closed; held_free(h))
        s->first_held = h->next;
}

void round_release_held(open_round *r, uint64_t end)
{
    for (contribution *s = r->contributions; s < r->contributions + r->size; s++)
        release_held(s, end);
    EACH_BUNDLE(b, r)
    release_held(&b->values, end);
}

static void release_closed(open_round *r)
{
    round_release_held(r, r->closed);
    if (r->closed > 0 && r->sums.pages && r->closed == page_end(r->closed - 1, r->part->data->len))
        array_put(&r->sums, round_shard(r)->tools.pool, r->closed - 1, NULL);
}

static gkv_status close_range(open_round *r, fault *err)
{
    range next = range_at(r, r->closed);
    update *u = &next.update;
    uint32_t root = r->part->data->collective.root;
    r->orphaned = r->part->kind->has_root && !r->contributions[root].done &&
                  member_gone(&round_run(r)->members[root]);
    gkv_status status = make_result(r, &next, err);
    slice_drop(&u->gradient);
    if (status == GKV_OK && !round_answer(r, u))
        status = stored_no_memory(r->part->data, err);
    slice_drop(&u->plain);
    slice_drop(&u->packed);
    r->closed += u->len;
    release_closed(r);
    return status;
}

gkv_status close_ranges(open_round *r, fault *err)
{
    uint64_t until = r->closed + STEP_ELEMS;
    do
        TRY(close_range(r, err));
    while (r->closed < min_u64(r->frontier, until));
    return r->closed < r->frontier ? GKV_E_PENDING : GKV_OK;
}

/* ---- The end ---- */

static void count(const open_round *r)
{
    job_stats *stats = &r->part->job->stats;
    stats->overflowed_rounds += r->overflowed;
    if (!r->part->data->home)
        return;
    uint64_t took_us = round_shard(r)->now_us - r->opened_us;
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
    p->job->fences += p->id == FENCE_ID;
    if (part_is_key(p)) {
        p->rounds = part_next_round(p) + 1;
        memset(p->configured_by, 0, sizeof p->configured_by);
        access_settle(p);
    } else if (!stored_lasts(p->data)) {
        part_remove(p, NULL);
    }
}

static gkv_status close_some(chore *c, fault *err)
{
    open_round *r = CONTAINER_OF(c, open_round, chore);
    if (r->clipping) {
        TRY(clip_measure(r, err));
        if (!clip_is_decided(r))
            return GKV_OK;
    }
    TRY(r->part->kind->close(r, err));
    if (r->closed == r->part->data->len)
        finish(r);
    return GKV_OK;
}

static bool blocks(const open_round *r, const contribution *s)
{
    return !s->done && (!s->begun || s->cursor < r->needed);
}

static void count_blockers(open_round *r)
{
    r->needed = r->part->kind->closes_by_pages ? r->frontier + PAGE_ELEMS : r->frontier + 1;
    r->blockers = 0;
    for (uint32_t rank = 0; rank < r->size; rank++) {
        contribution *s = &r->contributions[rank];
        s->blocks =
            member_counts(&round_run(r)->members[rank]) && round_includes(r, rank) && blocks(r, s);
        r->blockers += s->blocks;
    }
    EACH_BUNDLE(b, r)
    {
        b->values.blocks = bundle_counts(b) && blocks(r, &b->values);
        r->blockers += b->values.blocks;
    }
}

static bool all_have_begun(const open_round *r)
{
    for (uint32_t rank = 0; rank < r->size; rank++)
        if (!r->contributions[rank].begun && member_counts(&round_run(r)->members[rank]))
            return false;
    return true;
}

/* A barrier comes after the rounds that all ranks pushed before it, though it can overtake their
 * values, which go by way of relays, and their clipping. */
static bool awaits_late_rounds(const open_round *barrier)
{
    if (run_late_rounds(round_run(barrier)) == 0)
        return false;
    LIST_EACH (open_round, r, &barrier->part->job->rounds, link)
        if ((r->bundles || r->clipping) && r->last_began_us <= barrier->last_began_us &&
            all_have_begun(r))
            return true;
    return false;
}

static gkv_status round_advance(open_round *r, fault *err)
{
    bool ready = false;
    uint64_t len = r->part->data->len;
    if (!list_empty(&r->chore.link))
        return GKV_OK;
    TRY(find_frontier(r, &ready, &r->frontier, err));
    if (r->part->kind->closes_by_pages && r->frontier < len)
        r->frontier = page_start(r->frontier);
    if (!ready || r->frontier < len || r->clipping)
        count_blockers(r);
    if (!ready || (r->frontier == r->closed && r->frontier < len))
        return GKV_OK;
    if (r->part->id == FENCE_ID && awaits_late_rounds(r))
        return GKV_OK;
    if (!r->sealed)
        seal(r);
    r->chore.step = close_some;
    return chore_start(r->part->job, &r->chore, err);
}

static gkv_status advance_barrier(job *j, fault *err)
{
    part *barrier = map_get(&j->parts, FENCE_ID);
    return barrier && barrier->round ? round_advance(barrier->round, err) : GKV_OK;
}

/* A barrier, a drain or the end of the run may have been waiting for a round that has closed. */
static gkv_status release_fences(job *j, fault *err)
{
    const run *team = j->roster.run;
    if (run_count(team, MEMBER_ACTIVE) > 0 || run_late_rounds(team) > 0)
        return advance_barrier(j, err);
    roster_settle(&j->roster, j->shard->now_us);
    return GKV_OK;
}

gkv_status round_advance_after(open_round *r, contribution *s, fault *err)
{
    if (s->blocks && !blocks(r, s)) {
        s->blocks = false;
        r->blockers--;
    }
    if (r->blockers > 0)
        return GKV_OK;
    job *j = r->part->job;
    const run *team = round_run(r);
    size_t before = run_late_rounds(team);
    TRY(round_advance(r, err));
    return run_late_rounds(team) < before ? release_fences(j, err) : GKV_OK;
}

gkv_status rounds_reconsider(job *j, fault *err)
{
    LIST_EACH (open_round, r, &j->rounds, link)
        if (part_is_sync(r->part))
            TRY(round_advance(r, err));
        else
            async_find_laggards(r);
    return advance_barrier(j, err); /* which may have been opened before a round that held it */
}
