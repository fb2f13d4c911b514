#include "wire/frame.h"

#include "codec/codec.h"

#include <math.h>

void frame_encode(const frame *f, uint8_t out[FRAME_HEADER_BYTES])
{
    writer w = {.data = out, .capacity = FRAME_HEADER_BYTES};
    put_u8(&w, f->type);
    put_u8(&w, f->dtype);
    put_u8(&w, f->codec);
    put_u8(&w, f->epoch);
    put_u32(&w, f->len_bytes);
    put_u32(&w, f->flags);
    put_u32(&w, f->len_elems);
    put_u64(&w, f->key);
    put_u64(&w, f->offset);
    put_u64(&w, f->version);
    put_u64(&w, f->batch);
    put_f64(&w, f->weight);
    put_u32(&w, f->round);
    put_u32(&w, f->birth);
    put_u32(&w, f->call);
    put_i32(&w, f->priority);
}

uint64_t frame_peek(const uint8_t in[FRAME_HEADER_BYTES], uint64_t *key)
{
    enum { LEN_AT = 4, KEY_AT = 16 };
    reader of_len = {.data = in + LEN_AT, .len = sizeof(uint32_t)};
    reader of_key = {.data = in + KEY_AT, .len = sizeof *key};
    *key = get_u64(&of_key);
    return FRAME_HEADER_BYTES + (uint64_t)get_u32(&of_len);
}

static gkv_status check_values(const frame *f, fault *err)
{
    if (f->len_elems > PAGE_ELEMS)
        return fault_protocol(err, "a frame of %u elements, where the limit is %d", f->len_elems,
                              PAGE_ELEMS);
    if (f->dtype >= DTYPE_COUNT || f->codec >= CODEC_COUNT ||
        (f->len_elems > 0 && !dtype_valid(f->dtype)) ||
        (f->codec != CODEC_NONE && f->dtype != GKV_DTYPE_F32))
        return fault_protocol(err, "a frame with dtype %u and codec %u", f->dtype, f->codec);
    bool plain = f->codec == CODEC_NONE && !(f->flags & FLAG_ZSTD);
    bool has_positions = f->type == FRAME_RESULT && f->flags & FLAG_DELTA; /* of changed rows */
    if (plain && !has_positions && f->len_bytes != f->len_elems * dtype_size(f->dtype))
        return fault_protocol(err, "a frame of %u bytes for %u elements of %s", f->len_bytes,
                              f->len_elems, dtypes[f->dtype].name);
    return GKV_OK;
}

gkv_status frame_decode(const uint8_t in[FRAME_HEADER_BYTES], frame *f, fault *err)
{
    reader r = {.data = in, .len = FRAME_HEADER_BYTES};
    f->type = get_u8(&r);
    f->dtype = get_u8(&r);
    f->codec = get_u8(&r);
    f->epoch = get_u8(&r);
    f->len_bytes = get_u32(&r);
    f->flags = get_u32(&r);
    f->len_elems = get_u32(&r);
    f->key = get_u64(&r);
    f->offset = get_u64(&r);
    f->version = get_u64(&r);
    f->batch = get_u64(&r);
    f->weight = get_f64(&r);
    f->round = get_u32(&r);
    f->birth = get_u32(&r);
    f->call = get_u32(&r);
    f->priority = get_i32(&r);

    if (f->type == 0 || f->type >= FRAME_TYPE_LIMIT)
        return fault_protocol(err, "a frame of unknown type %u", f->type);
    if (f->len_bytes > FRAME_MAX_PAYLOAD_BYTES)
        return fault_protocol(err, "a frame of %u bytes, where the limit is 1 MiB", f->len_bytes);
    if (!isfinite(f->weight) || f->weight < 0)
        return fault_protocol(err, "a frame whose weight is negative or not finite");
    if (f->type == FRAME_SET || f->type == FRAME_PUSH || f->type == FRAME_RESULT ||
        f->type == FRAME_BUNDLE || f->type == FRAME_SHARE || f->type == FRAME_RETURN)
        return check_values(f, err);
    return GKV_OK;
}

void put_fault(writer *w, const fault *why)
{
    put_u32(w, why->status);
    put_text(w, why->message);
}

void get_fault(reader *r, fault *why)
{
    uint32_t status = get_u32(r);
    const char *message = get_text(r, FAULT_MESSAGE_BYTES);
    if (r->failed || !*message || status == GKV_OK || status == GKV_E_PENDING || status > UINT8_MAX)
        fault_format(why, GKV_E_PROTOCOL, "the peer failed, and garbled the reason");
    else
        fault_format(why, (gkv_status)status, "%s", message);
}

void get_farewell(const frame *f, reader *r, const char *sender, fault *why)
{
    fault said;
    get_fault(r, &said);
    if (f->flags & FLAG_UNSIGNED)
        fault_format(why, said.status, "%s %s", sender, said.message);
    else
        *why = said;
}
