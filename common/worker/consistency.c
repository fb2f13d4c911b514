#include "worker/consistency.h"

#include "base/hash.h"
#include "worker/finish.h"

#include <stdlib.h>

/* Stamps that are further apart come from different runs or writers. */
#define MOST_WRITES_APART UINT64_C(65536)

#define LEAST_PINNED_BYTES (64 * KIB)

static bool overwrites_value(const op *o)
{
    return o->kind == GKV_SET && o->args.array == GKV_ARRAY_VALUE && !op_has_rows(o) &&
           !o->result.created;
}

static bool writes(const op *o)
{
    bool only_creates = o->result.created && !o->request->overwrites;
    return o->state != OP_MERGED && !only_creates && (op_pushes(o) || o->kind == GKV_SET);
}

/* Names the set of keys that the request reads, or writes. One key needs no name, and gets 0. */
static uint32_t name_group(const request *r, bool reads)
{
    uint64_t group = 0;
    size_t members = 0;
    for (const op *o = r->ops; r->count > 1 && o < r->ops + r->count; o++) {
        if (reads ? o->kind == GKV_PULL : writes(o)) {
            group += hash_u64(o->id, o->key->birth);
            members++;
        }
    }
    return members > 1 ? (uint32_t)group | 1 : 0;
}

/* A group's stamps count its writes, so a reader can tell how far one key is behind. Those of a
 * round are alike on all ranks, as shards may differ on which ranks took part in it. */
uint64_t request_tag(request *r)
{
    const worker *w = r->worker;
    const op *end = r->ops + r->count;
    for (const op *o = r->ops; r->sets && o < end; o++)
        r->overwrites |= overwrites_value(o);
    uint32_t group = name_group(r, false), count = 0;
    bool sets_only = !r->pushes;
    if (group == 0 && !sets_only)
        return 0; /* the shards stamp such a round themselves */
    for (const op *o = r->ops; o < end; o++)
        if (writes(o))
            count = (uint32_t)max_u64(count, key_counts(w, o->key)->batches[sets_only]);
    for (const op *o = r->ops; o < end; o++)
        if (writes(o))
            o->key->counts.batches[sets_only] = count + 1;
    uint64_t origin = hash_u64(w->epoch, w->history + (sets_only ? w->config.seed : 0));
    return (uint64_t)group << 32 | (sets_only ? BATCH_OF_SETS : 0) |
           (origin + count) % BATCH_OF_SETS;
}

/* Whether two answers show the same writes. Versions alone cannot tell, since a lost rank or a
 * skipped round sets them apart for good. */
static bool in_step(const piece *a, const piece *b)
{
    if (a->batch == BATCH_UNWRITTEN || b->batch == BATCH_UNWRITTEN)
        return a->batch == b->batch && a->version == b->version;
    /* Clients may set the same values, or any rows, at once. Shards then differ on who was last. */
    bool rows = a->op->key->spec.dim || b->op->key->spec.dim;
    bool may_race = (rows ? a->batch | b->batch : a->batch & b->batch) & BATCH_OF_SETS;
    if (a->batch == b->batch)
        return !(rows && may_race) || a->version == b->version;
    bool one_writer = a->batch - b->batch + MOST_WRITES_APART <= 2 * MOST_WRITES_APART;
    /* But an observer may instead have seen the writer of one run, and later that of the next,
     * who has yet to reach the other piece. */
    const request *r = a->op->request;
    bool coexist = !r->worker->config.observer || (r->unchanged && (rows || a->fresh == b->fresh));
    return may_race && !one_writer && coexist && a->version == b->version;
}

static bool parts_in_step(const op *o)
{
    for (size_t i = 1; i < o->step.piece_count; i++)
        if (!in_step(&o->step.pieces[0], &o->step.pieces[i]))
            return false;
    return true;
}

/* What the keys of one group were seen at. */
typedef struct sighting {
    const piece *latest;
    uint64_t newest_version;
    bool torn;
} sighting;

static bool is_checked(const op *o)
{
    return o->kind == GKV_PULL && o->key->spec.consistency == CONSISTENCY_SYNC &&
           !(o->args.flags & GKV_ALLOW_TORN);
}

/* Pinning takes a round trip more, which pays if reading again would take longer than that. */
read_phase request_first_phase(const request *r)
{
    const worker *w = r->worker;
    uint64_t bytes = 0;
    if (!w->config.pins || (r->count == 1 && layout_shards(&w->layout) == 1))
        return READ_AT_ONCE;
    EACH_OP (o, r)
        if (op_is_pending(o) && is_checked(o))
            bytes += o->args.out.len * dtype_size(o->args.out.dtype);
    return bytes > LEAST_PINNED_BYTES ? READ_PINNING : READ_AT_ONCE;
}

bool pull_pins(const op *o)
{
    return o->request->reading == READ_PINNING && is_checked(o);
}

/* A key that has yet to be written has no group. If all that are read are one, it belongs there. */
static uint32_t group_of(const op *o, uint32_t all_read)
{
    uint64_t batch = o->step.pieces[0].batch;
    return batch == BATCH_UNWRITTEN ? all_read : batch_group(batch);
}

static bool compare_groups(request *r, uint32_t all_read, map *groups, sighting *room)
{
    for (const op *o = r->ops; o < r->ops + r->count; o++) {
        uint32_t group = is_checked(o) ? group_of(o, all_read) : 0;
        if (group == 0)
            continue;
        const piece *p = &o->step.pieces[0];
        sighting *s = map_get(groups, group);
        if (!s) {
            s = room++;
            s->latest = p;
            if (!map_put(groups, group, s))
                return false;
        }
        /* If one key has to be read again, it may come from a later write than the others. */
        s->torn |= (p->batch != s->latest->batch && !in_step(p, s->latest)) || !parts_in_step(o);
        s->newest_version = max_u64(s->newest_version, o->result.version);
        if (p->batch - s->latest->batch <= MOST_WRITES_APART)
            s->latest = p;
    }
    return true;
}

/* The version that the key should have after its group's latest write. */
static uint64_t version_to_match(const op *o, const sighting *s)
{
    uint64_t lag = s->latest->batch - o->step.pieces[0].batch;
    return lag <= MOST_WRITES_APART ? o->step.pieces[0].version + lag : s->newest_version;
}

/* Sets the aim of each pull that must be made again, and returns one of them, or NULL. */
static op *find_torn(request *r)
{
    map groups = {0};
    uint32_t all_read = name_group(r, true);
    sighting *room = all_read ? calloc(r->count, sizeof *room) : NULL;
    if (all_read && (!room || !compare_groups(r, all_read, &groups, room)))
        op_fail_no_memory(r->ops);
    op *torn = NULL;
    uint64_t lead = ((uint64_t)1 << min_u64(r->attempts, 12)) / 2;
    EACH_OP (o, r) {
        o->values.aim = 0;
        if (!is_checked(o))
            continue;
        const sighting *s = map_get(&groups, group_of(o, all_read));
        if (s && s->torn)
            o->values.aim = max_u64(1, version_to_match(o, s) + lead);
        else if (!parts_in_step(o) || o->step.reply_flags & FLAG_TORN)
            o->values.aim = max_u64(1, o->result.version + lead);
        /* No one version may suit all the parts, so every other attempt takes what is there. */
        if (o->values.aim && o->values.version_low == o->result.version && r->attempts % 2 &&
            !parts_in_step(o))
            o->values.aim = 1;
        torn = o->values.aim ? o : torn;
    }
    map_fini(&groups);
    free(room);
    return torn;
}

/* Notes whether the shards have answered as they did the last time. */
static void compare_with_last_attempt(request *r)
{
    uint64_t seen = 0;
    EACH_OP (o, r)
        for (size_t i = 0; o->kind == GKV_PULL && i < o->step.piece_count; i++) {
            const piece *p = &o->step.pieces[i];
            seen = hash_u64(p->batch, seen + 2 * p->version + p->fresh);
        }
    r->unchanged = r->attempts > 0 && seen == r->seen;
    r->seen = seen;
    if (!r->unchanged)
        r->seen_since_us = r->worker->now_us;
}

/* Whether nobody is going to finish the write that was seen half done. */
static bool is_hopeless(const request *r)
{
    const worker *w = r->worker;
    if (!r->unchanged)
        return w->now_us - r->patient_since_us >= w->config.stall_timeout_us;
    EACH_OP (o, r)
        if (o->values.aim && o->step.reply_flags & FLAG_FAILED)
            return true;
    return r->cancelled || w->now_us - r->seen_since_us >= w->config.stall_warning_us;
}

/* No round closes without a rank that takes part, so it can meet only another's set. */
static bool may_have_met_write(const request *r)
{
    const worker *w = r->worker;
    if (w->config.observer || w->draining || r->submitted_us <= w->drained_us)
        return true;
    for (const op *o = r->ops; o < r->ops + r->count; o++)
        for (size_t i = 0; is_checked(o) && i < o->step.piece_count; i++)
            if (o->step.pieces[i].batch & BATCH_OF_SETS)
                return true;
    return false;
}

/* Whether a second attempt would come after the rank's own next push, and see a later round. */
static bool is_overtaken(const request *r)
{
    for (const op *o = r->ops; o < r->ops + r->count; o++)
        if (o->values.aim && o->key->pushed_serial > r->serial)
            return true;
    return false;
}

/* False if nothing was pinned. */
static bool fetch_pinned(request *r)
{
    EACH_OP (o, r) {
        if (pull_pins(o) && o->state == OP_COMPARING) {
            r->unread++;
            op_requeue(o, false);
        }
    }
    r->reading = READ_FETCHING;
    return r->unread > 0;
}

/* Groups are named by their keys' births, so answers from before and after a replacement would not
 * even be compared. False if there is nothing to read again. */
static bool read_all_again(request *r)
{
    r->outdated = false;
    EACH_OP (o, r) {
        if (r->count > 1 && is_checked(o) && o->state == OP_COMPARING) {
            r->unread++;
            o->values.aim = 0;
            o->looked_again = false;
            op_requeue(o, false);
        }
    }
    return r->unread > 0;
}

static void check_reads(request *r)
{
    if (r->outdated && r->error.status == GKV_OK && read_all_again(r))
        return;
    compare_with_last_attempt(r);
    op *torn = r->error.status == GKV_OK && r->reading != READ_FETCHING ? find_torn(r) : NULL;
    /* A rank that was lost in mid-write can leave parts out of step until the next regroup. */
    bool tolerated = torn && r->worker->config.survives_loss &&
                     (r->attempts >= 3 || !may_have_met_write(r) || is_overtaken(r));
    if (torn && !tolerated && !is_hopeless(r)) {
        r->attempts++;
        EACH_OP (o, r) {
            r->unread += o->values.aim != 0;
            if (o->values.aim)
                op_requeue(o, false);
        }
        return;
    }
    if (torn && !tolerated) {
        fault why;
        fault_format(&why, GKV_E_DATA,
                     "key '%s' was caught in the middle of a write that has not finished: see "
                     "'gradkv status' for how to put the job in order, or allow a torn read",
                     torn->args.key);
        op_note_failure(torn, &why);
    }
    if (r->error.status == GKV_OK && r->reading == READ_PINNING && fetch_pinned(r))
        return;
    request_hold(r);
    EACH_OP (o, r)
        if (o->kind == GKV_PULL)
            op_finish(o);
    request_let_go(r);
}

void pull_over(op *o)
{
    op_step_aside(o);
    o->state = OP_COMPARING;
    if (--o->request->unread == 0)
        check_reads(o->request);
}
