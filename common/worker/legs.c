#include "worker/legs.h"

#include "worker/collective.h"
#include "worker/finish.h"
#include "worker/key.h"
#include "worker/relay.h"
#include "worker/send.h"

#include <string.h>

/* Below this, the headers and the extra hop cost more than the values. */
#define LEAST_RELAYED_BYTES (2 * KIB)

static bool passes_everyone(const op *o)
{
    return worker_of(o)->relay->sums_first && op_pushes(o);
}

/* In how many strands the piece's part goes by relays, or 0. All ranks of a group find the same. */
static uint32_t count_strands(const piece *p)
{
    const op *o = p->op;
    const worker *w = worker_of(o);
    const topology *t = &w->relay->hosts;
    if (p->span.len * dtype_size(o->key->spec.dtype) < LEAST_RELAYED_BYTES)
        return 0;
    if (passes_everyone(o))
        return (uint32_t)min_u64(t->groups, strands_most(p->span.len));
    return group_size(t, w->relay->group) > 1 && p->flow.link->machine != w->relay->machine;
}

static bool gives_values(const op *o)
{
    return op_reduces(o) && !(o->step.header.flags & FLAG_EMPTY);
}

/* A block of a reduce-scatter crosses the link once anyway. */
static bool takes_results(const op *o)
{
    return o->step.header.flags & FLAG_WANT && o->kind != GKV_REDUCE_SCATTER;
}

void detour_header(const piece *p, frame *f)
{
    if (p->flow.leg) {
        f->type = FRAME_SHARE;
        f->flags = 0;
        f->leg = p->flow.leg;
        f->offset = p->span.first + strand_at(&p->strand, p->sent);
        return;
    }
    f->bundles = p->bundles;
    f->flags |= FLAG_RELAYED | (gives_values(p->op) ? FLAG_CARRIED : 0);
    if (takes_results(p->op))
        f->flags &= ~(uint32_t)(FLAG_WANT | FLAG_BASE);
}

/* Even a rank that neither gives nor takes makes an offer, so that the relay does not wait. */
static void offer(const piece *whole, const piece *leg, uint32_t turn)
{
    const op *o = leg->op;
    const key_spec *spec = &o->key->spec;
    writer body = {0};
    put_consignment(&body,
                    &(consignment){whole->span.shard, whole->span.first, spec->len, leg->strand,
                                   turn, passes_everyone(o), spec->dtype, spec->reduce,
                                   spec_push_codec(spec), spec->zstd, whole->flow.pace,
                                   op_is_collective(o) ? collective_digest(o) : 0});
    if (op_is_collective(o))
        collective_put_opening(&body, whole);

    frame f = o->step.header;
    f.type = FRAME_OFFER;
    f.leg = leg->flow.leg;
    f.flags = (gives_values(o) ? 0 : FLAG_EMPTY) |
              (takes_results(o) ? f.flags & (FLAG_WANT | FLAG_BASE) : 0);
    outbox_add(&leg->flow.link->out, &f, &body);
}

/* Every shard needs values from the start, so the legs of one operation take turns on the way to a
 * sibling. Later operations of the same priority still come after them. */
static int64_t place_in_queue(const piece *leg, const piece *first_leg)
{
    int64_t priority = leg->op->step.header.priority;
    return leg->flow.link->sibling
               ? priority * ((int64_t)1 << 32) + (UINT32_MAX - first_leg->flow.leg)
               : priority;
}

static bool start_leg(piece *whole, const piece *first_leg, uint32_t index, uint32_t strands,
                      uint32_t turn)
{
    op *o = whole->op;
    worker *w = worker_of(o);
    const relay *r = w->relay;
    /* A rank that is alone has nothing to sum before the group whose turn it is. */
    uint32_t group = group_size(&r->hosts, r->group) > 1 ? r->group : turn % r->hosts.groups;
    piece *leg = &o->step.pieces[o->step.piece_count++];
    *leg = (piece){
        {&piece_flow, relay_link(w, group_rank(&r->hosts, group, turn)), .pace = whole->flow.pace},
        o,
        whole->span,
        .strand = strand_of(whole->span.len, index, strands),
        .opened = true,
        .awaited = takes_results(o)};
    if (!relay_number_leg(&leg->flow))
        return false;
    offer(whole, leg, turn);
    o->step.awaited += leg->awaited;
    o->step.unsent += gives_values(o);
    if (gives_values(o))
        link_send(&leg->flow, place_in_queue(leg, first_leg));
    return true;
}

static bool make_room(op *o, size_t legs)
{
    piece *more = pool_alloc(worker_of(o)->tools.pool, (o->step.piece_count + legs) * sizeof *more);
    if (!more)
        return false;
    memcpy(more, o->step.pieces, o->step.piece_count * sizeof *more);
    pool_release(o->step.pieces);
    o->step.pieces = more;
    return true;
}

bool op_add_legs(op *o)
{
    size_t count = o->step.piece_count, legs = 0;
    if (!op_awaits_round(o) || o->pair[0] != RANK_ANY)
        return true;
    for (size_t i = 0; i < count; i++)
        legs += count_strands(&o->step.pieces[i]);
    if (legs == 0)
        return true;

    if (gives_values(o) && o->key->restored) {
        o->step.hands_over_residual = codec_feeds_back(o->key->spec.codec);
        o->key->restored = false;
    }
    bool ok = make_room(o, legs);
    uint32_t turn = (uint32_t)(o->id >> 48);
    for (piece *p = o->step.pieces; ok && p < o->step.pieces + count; p++) {
        uint32_t strands = count_strands(p);
        if (strands > 0 && (gives_values(o) || takes_results(o)))
            p->bundles = bundle_pair(passes_everyone(o) ? 0 : worker_of(o)->relay->group, strands);
        for (uint32_t i = 0; ok && i < strands; i++)
            ok = start_leg(p, o->step.pieces + count, i, strands, turn++);
    }
    if (!ok)
        op_fail_no_memory(o);
    return ok;
}
