#include "shard/round.h"

#include "shard/access.h"
#include "shard/clip.h"
#include "shard/pile.h"

#include <inttypes.h>
#include <stdio.h>

open_round *round_new(part *p)
{
    job *j = p->job;
    uint32_t size = j->roster.run->size;
    open_round *r = pool_alloc(j->shard->tools.pool, sizeof *r + size * sizeof(contribution));
    if (!r)
        return NULL;
    r->part = p;
    r->size = size;
    r->sums = (array){.len = p->data->len, .dtype = stored_accumulator(p->data)};
    r->opened_us = r->last_began_us = j->shard->now_us;
    list_init(&r->chore.link);
    list_append(&j->rounds, &r->link);
    return p->round = r;
}

/* Makes the part's reservation fit the live run, or else takes working memory for one round. */
static gkv_status fund(part *p, uint64_t *working_bytes, fault *err)
{
    job *j = p->job;
    if (p->funded_run == j->roster.run->id)
        return GKV_OK;
    uint64_t needed = part_bytes(p);
    if (account_resize(&j->memory, stored_use(p->data), &p->reserved_bytes, needed, err) != GKV_OK)
        return account_resize(&j->memory, MEMORY_WORKING, working_bytes, needed - p->reserved_bytes,
                              err);
    p->funded_run = j->roster.run->id;
    return GKV_OK;
}

gkv_status round_open(part *p, fault *err)
{
    job *j = p->job;
    if (p->round)
        return GKV_OK;
    uint64_t working_bytes = 0;
    if (fund(p, &working_bytes, err) != GKV_OK)
        return fault_prefix(err, "'%s'", p->name);
    open_round *r = round_new(p);
    if (!r) {
        account_release(&j->memory, MEMORY_WORKING, working_bytes);
        return fault_no_memory(err);
    }
    r->working_bytes = working_bytes;
    return GKV_OK;
}

void held_free(held *h)
{
    if (h->debt)
        h->debt->settled(h->debt);
    slice_drop(&h->values);
    pool_release(h);
}

static void contribution_fini(contribution *s)
{
    for (held *h = s->first_held, *next; h; h = next) {
        next = h->next;
        held_free(h);
    }
    row_frames_drop(&s->rows);
}

void round_free(open_round *r)
{
    if (!r)
        return;
    for (contribution *s = r->contributions; s < r->contributions + r->size; s++)
        contribution_fini(s);
    EACH_BUNDLE(b, r)
    contribution_fini(&b->values);
    if (r->bundles)
        round_run(r)->relayed_rounds--;
    pool_release(r->bundles);
    clip_end(r);
    array_clear(&r->sums);
    pile_free(r->pile);
    account_release(&r->part->job->memory, MEMORY_WORKING, r->working_bytes);
    list_remove(&r->chore.link);
    list_remove(&r->link);
    r->part->round = NULL;
    pool_release(r);
}

bool round_under_way(const open_round *r)
{
    for (uint32_t rank = 0; r && rank < r->size; rank++)
        if (round_counts(r, rank))
            return true;
    return false;
}

void rounds_abandon(job *j)
{
    LIST_EACH (open_round, r, &j->rounds, link) {
        part *p = r->part;
        if (r->updated || pile_has_written(r->pile)) {
            part_note(p, (change){CHANGE_TEAR, .tear = TORN_BY_RUN});
            part_drop_packets(p);
        }
        round_free(r);
        access_settle(p);
    }
    j->era++;
}

bool round_is_pairwise(const open_round *r)
{
    return !part_is_key(r->part) && r->part->data->collective.pair[0] != RANK_ANY;
}

bool round_includes(const open_round *r, uint32_t rank)
{
    const uint32_t *pair = r->part->data->collective.pair;
    return !round_is_pairwise(r) || rank == pair[0] || rank == pair[1];
}

void round_name(const open_round *r, char *out, size_t out_bytes)
{
    part *p = r->part;
    if (!part_is_key(p) && !*p->name)
        snprintf(out, out_bytes, "a %s", p->kind->call);
    else if (!part_is_key(p))
        snprintf(out, out_bytes, "%s '%s'", p->kind->call, p->name);
    else if (!part_is_sync(p))
        snprintf(out, out_bytes, "'%s' with staleness=%" PRId64, p->name, p->data->spec.staleness);
    else
        snprintf(out, out_bytes, "'%s' round %u", p->name, part_next_round(p) + 1);
}

static bool has_arrived(const open_round *r, const contribution *s)
{
    for (uint32_t i = 0; i < bundle_count(s->bundles); i++)
        if (!r->bundles[bundle_number(s->bundles) + i].values.done)
            return false;
    return s->done;
}

/* Under async, those are missing who hold the foremost rank back. */
static bool is_missing(const open_round *r, uint32_t rank, uint64_t most_pushes)
{
    const key_spec *spec = &r->part->data->spec;
    if (clip_awaits(r, rank))
        return true;
    if (!member_counts(&round_run(r)->members[rank]) || !round_includes(r, rank))
        return false;
    if (spec->consistency == CONSISTENCY_SYNC)
        return !has_arrived(r, &r->contributions[rank]);
    return spec->staleness != STALENESS_UNBOUNDED &&
           r->contributions[rank].pushes + (uint64_t)spec->staleness < most_pushes;
}

bool round_explain(const open_round *r, stall *out)
{
    part *p = r->part;
    bool sync = part_is_sync(p);
    const waiter *puller = waiter_find(p, WAIT_PULL, NULL);
    if (!sync && !puller)
        return false;
    uint64_t most_pushes = 0;
    bool all_begun = true;
    for (uint32_t rank = 0; rank < r->size; rank++) {
        most_pushes = max_u64(most_pushes, r->contributions[rank].pushes);
        all_begun &= !sync || !is_missing(r, rank, 0) || r->contributions[rank].begun;
    }
    const char *key = *p->name ? p->name : p->kind->call;
    uint64_t number = !part_is_key(p) ? 0 : sync ? part_next_round(p) + 1 : most_pushes;
    stall_init(out, key, number, sync ? r->opened_us : puller->since_us);
    for (uint32_t rank = 0; rank < r->size; rank++)
        if (is_missing(r, rank, most_pushes) && (all_begun || !r->contributions[rank].begun))
            out->missing[out->missing_count++] = rank;
    char name[GKV_MAX_KEY_BYTES + 64];
    round_name(r, name, sizeof name);
    const char *deed = !sync ? "caught up"
                       : r->clipping && r->clipping->told
                           ? "got the norm of every key that is clipped with it"
                       : all_begun       ? "finished sending it"
                       : !part_is_key(p) ? "called it"
                                         : "pushed it";
    stall_word(out, round_run(r), name, deed);
    return out->missing_count > 0;
}
