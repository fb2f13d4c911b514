#include "replica/state.h"

#include "base/hash.h"

#include <stdlib.h>

#define DIGESTED_BYTES (4 * KIB)

void session_make_eager(void *self)
{
    session *s = self;
    if (list_empty(&s->in_eager))
        list_append(&s->replica->eager, &s->in_eager);
}

session *session_new(replica *r, const session *like)
{
    session *s = malloc(sizeof *s);
    if (!s || map_get(&r->by_id, like->id) || !map_put(&r->by_id, like->id, s)) {
        free(s);
        return NULL;
    }
    *s = (session){r, .id = like->id, like->who, like->rights, .timeout_us = like->timeout_us};
    memcpy(s->address, like->address, sizeof s->address);
    list_init(&s->in_eager);
    list_init(&s->in_changed);
    hello greeting = {WIRE_VERSION, .timeout_us = s->timeout_us, s->who};
    visitor client = {&greeting, &s->rights, s->address, .wake = session_make_eager, s};
    if (!shard_connect(r->shard, &client, &s->shard_end)) {
        map_remove(&r->by_id, s->id);
        free(s);
        return NULL;
    }
    list_append(&r->sessions, &s->link);
    return s;
}

void session_carry_visitor(carrier *c, session *s)
{
    CARRY(c, s->id);
    CARRY_TEXT(c, s->who.name);
    CARRY_TEXT(c, s->who.host);
    CARRY(c, s->who.pid);
    CARRY(c, s->rights.role);
    CARRY_TEXT(c, s->rights.jobs);
    CARRY_TEXT(c, s->rights.name);
    CARRY_TEXT(c, s->address);
    CARRY(c, s->timeout_us);
}

static void keep_output(session *s, output *o)
{
    *(s->first_output ? &s->last_output->next : &s->first_output) = o;
    s->last_output = o;
    s->kept_bytes += FRAME_HEADER_BYTES + o->payload.len;
}

void session_carry_state(carrier *c, session *s)
{
    CARRY(c, s->inputs);
    CARRY(c, s->outputs);
    CARRY(c, s->acked_outputs);
    bool reads = c->reads;
    output *o = s->first_output;
    for (uint64_t n = s->acked_outputs; n < s->outputs && carrier_is_well(c); n++, o = o->next) {
        if ((c->failed = reads && !(o = pool_alloc(c->pool, sizeof *o))))
            return;
        carry_frame(c, &o->frame);
        carry_slice(c, &o->payload);
        if (reads)
            keep_output(s, o);
    }
}

gkv_status session_take_input(session *s, const frame *f, slice *payload, fault *err)
{
    replica *r = s->replica;
    s->inputs++;
    r->input.from = s;
    r->input.summed = false;
    gkv_status status = s->shard_end.ops->receive(s->shard_end.self, f, payload, r->now_us, err);
    r->input.from = NULL;
    return status;
}

gkv_status session_take_output(session *s, const output **out, fault *err)
{
    output next = {0};
    *out = NULL;
    TRY(s->shard_end.ops->next(s->shard_end.self, &next.frame, &next.payload, s->replica->now_us,
                               err));
    if (!next.frame.type)
        return GKV_OK;
    output *kept = pool_alloc(s->replica->pool, sizeof *kept);
    if (!kept) {
        slice_drop(&next.payload);
        return fault_no_memory(err);
    }
    *kept = next;
    keep_output(s, kept);
    s->outputs++;
    *out = kept;
    return GKV_OK;
}

/* Leaves out what two sound copies may differ in: texts, times on disk, and what zstd makes. */
uint64_t output_digest(const output *o)
{
    const frame *f = &o->frame;
    uint64_t fields[] = {f->type,      f->flags & ~(uint32_t)FLAG_ZSTD,
                         f->len_elems, f->key,
                         f->offset,    f->version,
                         f->batch,     f->call};
    uint64_t digest = hash_bytes(fields, sizeof fields, 0);
    if (f->len_elems == 0 || f->flags & FLAG_ZSTD)
        return digest;
    return hash_bytes(o->payload.data, min_u64(o->payload.len, DIGESTED_BYTES), digest);
}

void session_trim(session *s, uint64_t acked_outputs)
{
    for (output *o; s->acked_outputs < acked_outputs && (o = s->first_output); s->acked_outputs++) {
        s->first_output = o->next;
        s->kept_bytes -= FRAME_HEADER_BYTES + o->payload.len;
        slice_drop(&o->payload);
        pool_release(o);
    }
}

void session_close(session *s, const fault *why)
{
    debts_disown(s);
    s->shard_end.ops->closed(s->shard_end.self, why, s->replica->now_us);
    session_trim(s, UINT64_MAX);
    map_remove(&s->replica->by_id, s->id);
    list_remove(&s->link);
    list_remove(&s->in_eager);
    list_remove(&s->in_changed);
    writer_fini(&s->settled);
    free(s);
}
