#include "store/valueblocks.h"

#include <stdlib.h>

#define SAMPLE_BYTES (4 * KIB)

gkv_status session_init(session *s, fault *err)
{
    s->lossless = lossless_new();
    s->room = malloc(PAGE_ELEMS * dtype_size(GKV_DTYPE_F64));
    return s->lossless && s->room ? GKV_OK : fault_no_memory(err);
}

void session_fini(session *s)
{
    block_file_close(&s->file);
    lossless_free(s->lossless);
    free(s->room);
}

/* Trained floats shrink by a fifth, at about the speed of a disk, so that would only cost time. It
 * pays on zeros and the like, which a sample finds. Returns 0 if it does not. */
static size_t compress(session *s, const uint8_t *data, size_t bytes, size_t width)
{
    if (bytes < SAMPLE_BYTES)
        return 0;
    const uint8_t *middle = data + (bytes - SAMPLE_BYTES) / 16 * 8;
    size_t sample = lossless_compress(s->lossless, middle, SAMPLE_BYTES, width, s->room);
    if (sample == 0 || sample > SAMPLE_BYTES / 4)
        return 0;
    return lossless_compress(s->lossless, data, bytes, width, s->room);
}

gkv_status value_blocks_write(session *s, uint32_t type, const stored *part, gkv_array which,
                              fault *err)
{
    const array *p = &part->arrays[which];
    for (uint64_t at = 0; at < p->len; at = page_end(at, p->len)) {
        if (!array_page(p, at))
            continue;
        size_t len = page_end(at, p->len) - at, bytes = len * dtype_size(p->dtype);
        size_t packed = compress(s, array_at(p, at), bytes, dtype_size(p->dtype));
        uint8_t room[16];
        writer w = WRITER_ON(room);
        put_u64(&w, part->first + at);
        put_u32(&w, (uint32_t)len);
        put_u8(&w, (uint8_t)which);
        put_u8(&w, packed != 0);
        TRY(block_write(&s->file, type, &w, packed ? s->room : array_at(p, at),
                        packed ? packed : bytes, err));
    }
    return GKV_OK;
}

gkv_status value_block_describe(session *s, value_block *out, fault *err)
{
    reader *r = &s->file.description;
    out->first = get_u64(r);
    out->len = get_u32(r);
    out->which = get_u8(r);
    out->packed = get_u8(r);
    if (r->failed || out->which >= ARRAY_COUNT || out->len > PAGE_ELEMS ||
        out->first > MAX_KEY_ELEMS)
        return block_damaged(&s->file, "values are described wrongly", err);
    return GKV_OK;
}

gkv_status value_block_values(session *s, const value_block *b, gkv_dtype dtype,
                              const uint8_t **values, fault *err)
{
    TRY(block_data(&s->file, values, err));
    size_t bytes = b->len * dtype_size(array_dtype(b->which, dtype)), got = s->file.data_bytes;
    if (b->packed) {
        if (!lossless_reserve(s->lossless, bytes))
            return fault_no_memory(err);
        got = lossless_expand(s->lossless, *values, got, s->room, bytes);
        *values = s->room;
    }
    return got == bytes ? GKV_OK : block_damaged(&s->file, "values have the wrong size", err);
}

gkv_status value_block_read(session *s, assembly *a, draft *d, fault *err)
{
    value_block b;
    const uint8_t *values;
    TRY(value_block_describe(s, &b, err));
    if (!a)
        return block_data(&s->file, &values, err);
    if (!d || !draft_overlaps(d, b.first, b.len))
        return GKV_OK;
    TRY(value_block_values(s, &b, d->part->spec.dtype, &values, err));
    bool ok = draft_fill(a, d, b.which, b.first, b.len, values) &&
              draft_note(a, d, b.which, b.first, b.len, s->file.place);
    return ok ? GKV_OK : fault_no_memory(err);
}
