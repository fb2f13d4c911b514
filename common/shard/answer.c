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

/* Everyone shares one encoding of the result, but for those who cannot use it. */
bool round_answer(open_round *r, update *u)
{
    part *p = r->part;
    bool last = u->at + u->len == p->data->len;
    uint32_t ending = last ? FLAG_LAST | (r->orphaned ? FLAG_ORPHAN : 0) : 0;
    frame plain = {FRAME_RESULT,
                   (uint8_t)p->data->spec.dtype,
                   .flags = ending | (u->overflowed ? FLAG_OVERFLOW : 0),
                   .len_elems = (uint32_t)u->len,
                   .key = p->id,
                   .offset = p->data->first + u->at,
                   .version = p->data->version};
    frame shared = plain;
    slice payload = slice_ref(u->packed.data ? u->packed : u->plain);
    if (u->packed.data) {
        shared.dtype = u->packed_as.dtype;
        shared.codec = u->packed_as.codec;
        shared.flags |= u->packed_as.flags;
    }
    if (p->data->spec.zstd)
        payload_compress(&round_shard(r)->tools, &shared, &payload);

    for (uint32_t rank = 0; rank < r->size; rank++) {
        const contribution *s = &r->contributions[rank];
        peer *to = round_listener(r, rank);
        bool has_base = s->flags & FLAG_BASE && s->base_version == r->base_version;
        plain.priority = shared.priority = s->priority;
        if (!to || (!(s->flags & FLAG_WANT) && !last))
            continue;
        if (!(s->flags & FLAG_WANT))
            outbox_add(&to->out,
                       &(frame){FRAME_RESULT, .flags = ending | (r->overflowed ? FLAG_OVERFLOW : 0),
                                .key = p->id, .version = p->data->version},
                       NULL);
        else if (to->local || (shared.flags & FLAG_DELTA && !has_base))
            part_send(p, to, &plain, slice_ref(u->plain), (packing){.zstd = p->data->spec.zstd});
        else
            part_send(p, to, &shared, slice_ref(payload), (packing){0});
    }
    bool keeps = r->updated && p->data->spec.pull_codec != CODEC_NONE && part_is_key(p);
    bool ok = !keeps || keep_packet(p, &shared, payload);
    slice_drop(&payload);
    return ok;
}
