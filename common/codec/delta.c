/* docs/dev/formats.md has the byte layout. */
#include "codec/delta.h"

#include "base/bytes.h"
#include "base/util.h"
#include "codec/changes.h"

#include <stdlib.h>
#include <zstd.h>

#define SAMPLES 128
#define GOLDEN_STEP 0x9e3779b9u /* 2^32 over the golden ratio */
#define WORTH_PACKING_BYTES 32

struct delta_coder {
    find_changes_loop *find;
    ZSTD_CCtx *compressor;
    ZSTD_DCtx *expander;
    uint8_t streams[STREAM_COUNT][STREAM_MAX_BYTES(DELTA_MAX_BYTES)];
    uint8_t encoded[DELTA_MAX_BYTES];
};

delta_coder *delta_coder_new(const kernels *k)
{
    static find_changes_loop *const loops[] = {ISA_TABLE(find_changes)};
    delta_coder *c = malloc(sizeof *c);
    if (!c)
        return NULL;
    c->find = loops[k->isa];
    c->compressor = ZSTD_createCCtx();
    c->expander = ZSTD_createDCtx();
    if (!c->compressor || !c->expander) {
        delta_coder_free(c);
        return NULL;
    }
    ZSTD_CCtx_setParameter(c->compressor, ZSTD_c_compressionLevel, 1);
    ZSTD_CCtx_setParameter(c->compressor, ZSTD_c_minMatch, 7);
    ZSTD_CCtx_setParameter(c->compressor, ZSTD_c_hashLog, 6);
    return c;
}

void delta_coder_free(delta_coder *c)
{
    if (!c)
        return;
    ZSTD_freeCCtx(c->compressor);
    ZSTD_freeDCtx(c->expander);
    free(c);
}

/* Judges by a sample, whose steps fall in with no length of a tensor's rows. */
static inline bool looks_dense(size_t width, size_t bytes, const uint8_t *base,
                               const uint8_t *values)
{
    const uint64_t len = bytes / width;
    size_t changed = 0;
    for (uint32_t i = 0; i < SAMPLES; i++) {
        const size_t index = (uint32_t)(i * GOLDEN_STEP) * len >> 32;
        changed += element_at(width, base, index) != element_at(width, values, index);
    }
    return changed > SAMPLES * 3 / 4;
}

/* Appends a stream after its size. False if it does not fit. */
static bool put_stream(delta_coder *c, const uint8_t *stream, size_t len, uint8_t **at,
                       const uint8_t *end)
{
    uint32_t head;
    if ((size_t)(end - *at) < sizeof head)
        return false;
    uint8_t *body = *at + sizeof head;
    const size_t room = (size_t)(end - body);
    size_t size = len;
    if (len >= WORTH_PACKING_BYTES) {
        size_t packed = ZSTD_compress2(c->compressor, body, min_u64(room, len - 1), stream, len);
        if (!ZSTD_isError(packed))
            size = packed;
    }
    if (size > room)
        return false;
    if (size == len)
        memcpy(body, stream, len);
    head = (uint32_t)(size << 1 | (size < len));
    memcpy(*at, &head, sizeof head);
    *at = body + size;
    return true;
}

static delta encode(delta_coder *c, page_shape s, const void *base, const void *values,
                    void *advanced)
{
    if (s.bytes == 0)
        return (delta){DELTA_NONE};
    if (WITH_WIDTH(s.width, looks_dense, s.bytes, base, values)) {
        if (advanced)
            memcpy(advanced, values, s.bytes);
        return (delta){DELTA_DENSE};
    }
    changes found = {{c->streams[GAPS], c->streams[DIFFERENCES]}};
    c->find(s, base, values, advanced, &found);
    if (found.len[GAPS] == 0)
        return (delta){DELTA_NONE};

    /* A smaller saving is not worth the work of applying it. */
    const uint8_t *end = c->encoded + s.bytes * 7 / 8;
    uint8_t *at = c->encoded;
    for (size_t i = 0; i < STREAM_COUNT; i++)
        if (!put_stream(c, found.data[i], found.len[i], &at, end))
            return (delta){DELTA_DENSE};
    return (delta){DELTA_SPARSE, c->encoded, (size_t)(at - c->encoded)};
}

delta delta_encode(delta_coder *c, page_shape s, const void *base, const void *values)
{
    return encode(c, s, base, values, NULL);
}

delta delta_advance(delta_coder *c, page_shape s, void *base, const void *values)
{
    return encode(c, s, base, values, base);
}

static reader get_stream(delta_coder *c, reader *in, uint8_t *scratch, size_t max_bytes)
{
    const uint32_t head = get_u32(in), size = head >> 1;
    const uint8_t *body = get_bytes(in, size);
    if (!body || !(head & 1))
        return (reader){body, size, .failed = !body};
    const size_t len = ZSTD_decompressDCtx(c->expander, scratch, max_bytes, body, size);
    return (reader){scratch, len, .failed = ZSTD_isError(len)};
}

/* 0, which no change has, if it is cut short or has more bits than an element. */
static inline uint64_t get_code(size_t width, reader *differences)
{
    const size_t bits = 8 * width;
    uint64_t code = 0;
    for (size_t shift = 0; shift < bits; shift += 7) {
        const uint64_t byte = get_u8(differences);
        code |= byte % DIFFERENCE_GOES_ON << shift;
        if (byte < DIFFERENCE_GOES_ON)
            return byte == 0 || (shift + 7 > bits && byte >> (bits - shift)) ? 0 : code;
    }
    return 0;
}

static inline __attribute__((always_inline)) bool
apply_changes(size_t width, size_t bytes, uint8_t *page, reader gaps, reader differences)
{
    size_t index = 0;
    for (size_t i = 0; i < gaps.len; i++) {
        index += gaps.data[i];
        if (index >= bytes / width)
            return false;
        if (gaps.data[i] == GAP_GOES_ON)
            continue;
        const uint64_t code = get_code(width, &differences);
        if (code == 0)
            return false;
        const uint64_t after = element_at(width, page, index) + (code >> 1 ^ -(code & 1));
        memcpy(page + index++ * width, &after, width);
    }
    return differences.len == 0;
}

bool delta_apply(delta_coder *c, page_shape s, void *page, const uint8_t *data, size_t len)
{
    reader in = {data, len};
    const size_t max_bytes = STREAM_MAX_BYTES(s.bytes);
    const reader gaps = get_stream(c, &in, c->streams[GAPS], max_bytes);
    const reader differences = get_stream(c, &in, c->streams[DIFFERENCES], max_bytes);
    if (gaps.failed || differences.failed || in.len > 0)
        return false;
    return WITH_WIDTH(s.width, apply_changes, s.bytes, page, gaps, differences);
}
