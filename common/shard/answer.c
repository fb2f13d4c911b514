#include "shard/answer.h"

peer *round_listener(const open_round *r, uint32_t rank)
{
    return r->contributions[rank].begun ? round_run(r)->members[rank].peer : NULL;
}

void round_send_skipped(const open_round *r, peer *to, const writer *ranks)
{
    writer body = {.failed = ranks->failed};
    put_bytes(&body, ranks->data, ranks->len);
    outbox_add(&to->out, &(frame){FRAME_SKIPPED, .key = r->part->id}, &body);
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

/* A range's result as it is, and as everyone who can use that shares it. */
typedef struct encodings {
    frame plain, shared;
    slice plain_values, shared_values;
} encodings;

static void send_result(open_round *r, peer *to, const contribution *s, const encodings *e,
                        const bundle *b)
{
    bool has_base = s->flags & FLAG_BASE && s->base_version == r->base_version;
    bool plain = to->traits.plain || (e->shared.flags & FLAG_DELTA && !has_base);
    frame f = plain ? e->plain : e->shared;
    f.priority = s->priority;
    if (b) {
        f.type = FRAME_RETURN;
        f.leg = b->leg;
    }
    part_send(r->part, to, &f, slice_ref(plain ? e->plain_values : e->shared_values),
              (packing){.zstd = plain && r->part->data->spec.zstd});
}

/* Of a reduce-scatter. False if the range has nothing of the rank's block. */
static bool send_block(open_round *r, uint32_t rank, const encodings *e)
{
    const key_spec *spec = &r->part->data->spec;
    uint64_t block = spec->len / r->size, end = e->plain.offset + e->plain.len_elems;
    uint64_t from = max_u64(e->plain.offset, rank * block), to = min_u64(end, (rank + 1) * block);
    if (from >= to)
        return false;
    size_t size = dtype_size(spec->dtype);
    slice values = slice_ref(e->plain_values);
    values.data += (from - e->plain.offset) * size;
    values.len = (to - from) * size;
    frame f = e->plain;
    f.offset = from;
    f.len_elems = (uint32_t)(to - from);
    f.priority = r->contributions[rank].priority;
    part_send(r->part, round_listener(r, rank), &f, values, (packing){.zstd = spec->zstd});
    return true;
}

static void answer_rank(open_round *r, uint32_t rank, const encodings *e)
{
    const part *p = r->part;
    const contribution *s = &r->contributions[rank];
    peer *to = round_listener(r, rank);
    if (!to)
        return;
    bool answered = s->flags & FLAG_WANT;
    if (answered && p->data->collective.kind == COLLECTIVE_REDUCE_SCATTER)
        answered = send_block(r, rank, e);
    else if (answered)
        send_result(r, to, s, e, NULL);
    if (answered || !(e->plain.flags & FLAG_LAST))
        return;
    /* Behind the values of a block, which have the same priority. */
    frame last = {FRAME_RESULT, .flags = e->plain.flags | (r->overflowed ? FLAG_OVERFLOW : 0),
                  .key = p->id, .version = p->data->version, .priority = s->priority};
    if (s->flags & FLAG_WANT)
        outbox_add_values(&to->out, &last, (slice){0}, (packing){0});
    else
        outbox_add(&to->out, &last, NULL);
}

bool round_answer(open_round *r, update *u)
{
    part *p = r->part;
    bool last = u->at + u->len == p->data->len;
    uint32_t ending = last ? FLAG_LAST | (r->orphaned ? FLAG_ORPHAN : 0) : 0;
    encodings e = {.plain = {FRAME_RESULT, (uint8_t)p->data->spec.dtype,
                             .flags = ending | (u->overflowed ? FLAG_OVERFLOW : 0),
                             .len_elems = (uint32_t)u->len, .key = p->id,
                             .offset = p->data->first + u->at, .version = p->data->version},
                   .plain_values = u->plain,
                   .shared_values = slice_ref(u->packed.data ? u->packed : u->plain)};
    e.shared = e.plain;
    if (u->packed.data) {
        e.shared.dtype = u->packed_as.dtype;
        e.shared.codec = u->packed_as.codec;
        e.shared.flags |= u->packed_as.flags;
    }
    if (p->data->spec.zstd && p->data->collective.kind != COLLECTIVE_REDUCE_SCATTER)
        payload_compress(&round_shard(r)->tools, &e.shared, &e.shared_values);

    EACH_BUNDLE(b, r)
    {
        peer *relay = round_run(r)->members[b->relay].peer;
        if (b->values.flags & FLAG_WANT && relay && strand_has(&b->strand, u->at))
            send_result(r, relay, &b->values, &e, b);
    }
    for (uint32_t rank = 0; rank < r->size; rank++)
        answer_rank(r, rank, &e);

    bool keeps = r->updated && p->data->spec.pull_codec != CODEC_NONE && part_is_key(p);
    bool ok = !keeps || keep_packet(p, &e.shared, e.shared_values);
    slice_drop(&e.shared_values);
    return ok;
}
