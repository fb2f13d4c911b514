/* Taking contributions in. */
#include "base/text.h"
#include "shard/table.h"
#include "shard/update.h"

#include <stdio.h>

static scratch *tools_of(const open_round *r)
{
    return &r->part->job->shard->tools;
}

static gkv_status round_open(part *p, fault *err)
{
    job *j = p->job;
    if (p->round)
        return GKV_OK;
    if (part_reserve(p, err) != GKV_OK)
        return fault_prefix(err, "'%s'", p->name);
    open_round *r =
        pool_alloc(j->shard->tools.pool, sizeof *r + j->run->size * sizeof(contribution));
    if (!r)
        return fault_no_memory(err);
    r->part = p;
    r->size = j->run->size;
    r->sums = (array){.len = p->len, .dtype = part_accumulator(p)};
    r->opened_us = r->last_began_us = j->shard->now_us;
    list_append(&j->rounds, &r->link);
    p->round = r;
    return GKV_OK;
}

void round_free(open_round *r)
{
    if (!r)
        return;
    for (contribution *s = r->contributions; s < r->contributions + r->size; s++) {
        for (held *h = s->first_held, *next; h; h = next) {
            next = h->next;
            slice_drop(&h->values);
            pool_release(h);
        }
        row_frames_drop(&s->rows, r->part->job);
    }
    array_clear(&r->sums);
    list_remove(&r->link);
    r->part->round = NULL;
    pool_release(r);
}

bool round_under_way(const open_round *r)
{
    for (uint32_t rank = 0; r && rank < r->size; rank++)
        if (r->contributions[rank].begun)
            return true;
    return false;
}

/* ---- Collectives ---- */

static void describe_call(const collective *c, const key_spec *spec, char *out, size_t out_bytes)
{
    static const char *const kinds[] = {"", "allreduce", "broadcast", "barrier"};
    char tensor[OPTION_VALUE_BYTES], options[SPEC_TEXT_BYTES];
    spec_format_tensor(spec, tensor, sizeof tensor);
    spec_format_options(spec, options);
    snprintf(out, out_bytes, "%s of %s", kinds[c->kind], tensor);
    if (c->kind == COLLECTIVE_BROADCAST)
        text_append(out, out_bytes, " from rank %u", c->root);
    else
        text_append(out, out_bytes, " with %s", options);
}

static bool same_call(const part *p, const collective *c, const key_spec *spec)
{
    const collective *d = &p->collective;
    const key_spec *s = &p->spec;
    return c->kind == d->kind && c->root == d->root && c->pair[0] == d->pair[0] &&
           c->pair[1] == d->pair[1] && c->first == p->first && c->len == p->len &&
           spec->dtype == s->dtype && spec->len == s->len && spec->reduce == s->reduce &&
           spec->pull_codec == s->pull_codec && spec->pull_threshold == s->pull_threshold &&
           spec->pull_ratio == s->pull_ratio;
}

static gkv_status refuse_call(const message *m, const part *p, const collective *c,
                              const key_spec *spec, fault *err)
{
    char theirs[256], ours[256];
    describe_call(c, spec, theirs, sizeof theirs);
    describe_call(&p->collective, &p->spec, ours, sizeof ours);
    return fault_set(err, GKV_E_MISMATCH, "'%s': rank %u calls %s, but rank %u called %s", p->name,
                     m->from->rank, theirs, p->declared_rank, ours);
}

gkv_status handle_open(message *m, fault *err)
{
    collective c;
    key_spec spec;
    TRY(get_collective(&m->body, &c, &spec, err));
    part *p = map_get(&m->job->parts, m->frame->key);
    if ((p && !p->collective.kind) || c.root >= m->from->run->size)
        return fault_protocol(err, "collective '%s' does not fit the run", c.name);
    if (p && !same_call(p, &c, &spec)) {
        if (p->round)
            return refuse_call(m, p, &c, &spec, err);
        part_remove(p, NULL); /* it was kept for a residual that no longer fits */
        p = NULL;
    }
    if (!p) {
        p = part_new(m->job, m->frame->key, c.name, false);
        if (!p)
            return fault_no_memory(err);
        p->collective = c;
        p->collective.name = p->name;
        p->home = m->frame->flags & FLAG_HOME;
        p->state = PART_READY;
        if (part_define(p, &spec, c.first, c.len, err) != GKV_OK)
            return fault_prefix(err, "collective '%s'", p->name);
    }
    if (!p->round)
        p->declared_rank = m->from->rank;
    return round_open(p, err);
}

/* ---- Sync ---- */

static bool hold(open_round *r, contribution *s, const frame *f, slice values)
{
    pool *from = tools_of(r)->pool;
    held *h = pool_alloc(from, sizeof *h);
    if (!h)
        return false;
    *h = (held){.at = s->cursor, .end = s->cursor + f->len_elems, .dtype = f->dtype};
    /* A plain push from this process needs its tensor back before the other ranks have pushed. */
    bool may_stay_lent = s->flags & FLAG_WANT || r->part->collective.kind;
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
    const scratch *tools = tools_of(r);
    reduce_op op = r->part->spec.reduce;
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

/* ---- Async ---- */

static bool streams_back(const part *p, const contribution *s)
{
    return s->flags & FLAG_WANT && s->weight > 0 && p->spec.staleness == STALENESS_UNBOUNDED;
}

static bool apply_now(open_round *r, contribution *s, peer *from, const frame *f, slice values)
{
    part *p = r->part;
    const scratch *tools = tools_of(r);
    update u = {.at = s->cursor, .len = f->len_elems, .gradient = values, .step = s->step};
    reduce_input incoming = {values.data, f->dtype, p->spec.reduce == REDUCE_SUM ? s->weight : 1};
    slice widened = {0};
    if (incoming.weight != 1 || f->dtype != r->sums.dtype) {
        if (!slice_new(tools->pool, u.len * dtype_size(r->sums.dtype), &widened))
            return false;
        tools->kernels->reduce(REDUCE_SUM, r->sums.dtype, widened.data, &incoming, 1, u.len);
        u.gradient = widened;
    }
    bool ok = update_apply(p, &u);
    s->flags |= u.overflowed ? FLAG_OVERFLOW : 0;
    if (ok && streams_back(p, s)) {
        frame result = {FRAME_RESULT, (uint8_t)p->spec.dtype, .len_elems = f->len_elems,
                        .key = p->id, .offset = f->offset,    .priority = s->priority};
        part_send(p, from, &result, slice_ref(u.plain),
                  (packing){p->spec.pull_codec, p->spec.zstd});
    }
    slice_drop(&u.plain);
    slice_drop(&widened);
    return ok;
}

static gkv_status finish_async(open_round *r, contribution *s, peer *from, fault *err)
{
    part *p = r->part;
    job_stats *stats = &p->job->stats;
    bool overflowed = false;
    if (p->table)
        TRY(table_update(p, s, 1, s->step, &overflowed, err));
    s->flags |= overflowed ? FLAG_OVERFLOW : 0;
    s->begun = s->done = false;
    s->pushes++;
    p->version += s->weight > 0;
    stats->rounds += p->home;
    stats->skipped_rounds += p->home && s->flags & FLAG_SKIP;
    stats->overflowed_rounds += (s->flags & FLAG_OVERFLOW) != 0;
    if (s->flags & FLAG_SKIP) {
        uint8_t room[sizeof(uint32_t)];
        writer ranks = WRITER_ON(room);
        put_u32(&ranks, from->rank);
        round_send_skipped(r, from, &ranks);
    }
    frame result = {FRAME_RESULT,          .flags = s->flags & FLAG_OVERFLOW,
                    .key = p->id,          .offset = p->first,
                    .version = p->version, .priority = s->priority};
    bool pulls = s->flags & FLAG_WANT && !streams_back(p, s);
    result.flags |= pulls ? 0 : FLAG_LAST;
    if (result.flags)
        outbox_add_values(&from->out, &result, (slice){0}, (packing){0});
    if (pulls)
        TRY(pull_begin(from, p, &result, &(pull_request){.end = p->first + p->len}, err));
    access_settle(p);
    return GKV_OK;
}

/* ---- Either ---- */

static gkv_status begin_contribution(open_round *r, const message *m, fault *err)
{
    const frame *f = m->frame;
    part *p = r->part;
    peer *from = m->from;
    contribution *s = &r->contributions[from->rank];
    bool sync = p->spec.consistency == CONSISTENCY_SYNC, brings = !(f->flags & FLAG_EMPTY);
    bool broadcast = p->collective.kind == COLLECTIVE_BROADCAST;
    if (s->begun || f->epoch != from->run->epoch || !round_includes(r, from->rank) ||
        (sync && !p->collective.kind && f->round != part_next_round(p)))
        return fault_protocol(err, "a push of '%s' for round %u, out of turn", p->name, f->round);
    if (brings &&
        (f->weight == 0 || f->flags & FLAG_SKIP || (broadcast && from->rank != p->collective.root)))
        return fault_protocol(err, "a push of '%s' with values that cannot count", p->name);
    *s = (contribution){
        .begun = true,
        /* A rank in this process that waits for the result anyway can lend its tensor until then.
         */
        .holds = from->run->deterministic || broadcast || (from->local && f->flags & FLAG_WANT),
        .flags = f->flags & (FLAG_SKIP | FLAG_WANT | FLAG_BASE),
        .priority = f->priority,
        .weight = brings ? f->weight : 0,
        .batch = f->batch,
        .base_version = f->version,
        .pushes = s->pushes,
    };
    if (!sync && brings)
        s->step = ++p->steps;
    uint64_t now_us = m->job->shard->now_us;
    from->run->members[from->rank].last_push_us = now_us;
    r->last_rank = from->rank;
    r->next_to_last_began_us = r->last_began_us;
    r->last_began_us = now_us;
    return GKV_OK;
}

static gkv_status take_values(open_round *r, contribution *s, message *m, fault *err)
{
    const frame *f = m->frame;
    part *p = r->part;
    if (s->weight == 0 || (f->dtype != p->spec.dtype && f->dtype != r->sums.dtype))
        return fault_protocol(err, "values that do not fit '%s'", p->name);
    TRY(part_check_range(p, f, s->cursor, err));
    slice values;
    TRY(message_values(m, &values, err));
    m->job->stats.plain_bytes_in += f->len_elems * dtype_size(p->spec.dtype);
    bool ok = true;
    if (p->spec.consistency == CONSISTENCY_ASYNC)
        ok = apply_now(r, s, m->from, f, values);
    else if (f->len_elems > 0)
        ok = s->holds ? hold(r, s, f, values) : add(r, s, f, values);
    slice_drop(&values);
    s->cursor += f->len_elems;
    return ok ? GKV_OK
              : fault_set(err, GKV_E_MEMORY, "a server ran out of memory for '%s'", p->name);
}

gkv_status handle_push(message *m, fault *err)
{
    const frame *f = m->frame;
    part *p = map_get(&m->job->parts, f->key);
    if (!p || p->state != PART_READY || p->birth != f->birth)
        return fault_set(err, GKV_E_NOT_FOUND,
                         "%s pushed a key that has been deleted since it declared it",
                         run_name(m->from->run, m->from->rank).text);
    if ((f->type == FRAME_PUSH_ROWS) != (p->table != NULL) || (p->table && f->flags & FLAG_WANT))
        return fault_protocol(err, "a push that is not for a key like '%s'", p->name);
    if (f->flags & FLAG_FIRST) {
        TRY(round_open(p, err));
        TRY(begin_contribution(p->round, m, err));
    }
    open_round *r = p->round;
    contribution *s = r ? &r->contributions[m->from->rank] : NULL;
    if (!s || !s->begun || s->done || (f->flags & FLAG_EMPTY && s->weight > 0))
        return fault_protocol(err, "a push of '%s' that has no beginning", p->name);
    if (f->flags & FLAG_EMPTY)
        s->cursor = p->len;
    else
        TRY(p->table ? row_frames_add(&s->rows, p, m, err) : take_values(r, s, m, err));
    s->done = p->table ? (f->flags & (FLAG_LAST | FLAG_EMPTY)) != 0 : s->cursor == p->len;
    if (p->spec.consistency == CONSISTENCY_SYNC)
        return round_advance(r, err);
    return s->done ? finish_async(r, s, m->from, err) : GKV_OK;
}

bool round_holds_back(const part *p, const peer *puller)
{
    const open_round *r = p->round;
    if (p->spec.staleness == STALENESS_UNBOUNDED || !r || !puller->run)
        return false;
    uint64_t pushes = r->contributions[puller->rank].pushes;
    for (uint32_t rank = 0; rank < r->size; rank++)
        if (member_counts(&puller->run->members[rank]) &&
            pushes > r->contributions[rank].pushes + (uint64_t)p->spec.staleness)
            return true;
    return false;
}
