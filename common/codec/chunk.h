/* What a codec with error feedback provides, once per instruction set. Each call handles one chunk,
 * of 1 to CODEC_CHUNK_ELEMS elements. docs/dev/formats.md has the byte layouts. */
#pragma once

#include "base/bytes.h"
#include "base/util.h"
#include "codec/codec.h"
#include "math/isa.h"

/* Far above any gradient, and low enough that no sum or product within a codec can overflow. */
#define FEEDBACK_LIMIT 0x1p116f

/* int8, int4 and 1bit have a scale for this many elements. */
#define BLOCK_ELEMS 256

typedef struct chunk_codec {
    size_t (*encoded_bytes)(const codec_params *params, size_t len);

    /* Encodes `values`, which are within FEEDBACK_LIMIT, and subtracts from them what was sent. */
    void (*encode)(const codec_params *params, float *values, size_t len, uint8_t *out);

    bool (*decode)(reader *in, float *out, size_t len);
} chunk_codec;

ISA_DECLARE(const chunk_codec, codec_int8);
ISA_DECLARE(const chunk_codec, codec_2bit);
ISA_DECLARE(const chunk_codec, codec_1bit);
ISA_DECLARE(const chunk_codec, codec_topk);
ISA_DECLARE(const chunk_codec, codec_int4);

/* residual += in, held within FEEDBACK_LIMIT. */
typedef void feedback_loop(float *residual, const float *in, size_t len);
ISA_DECLARE(feedback_loop, feedback);

/* Lets the next chunk's residual come from memory while an encoder computes on this one. */
static inline void fetch_ahead(const float *values, size_t at)
{
    uintptr_t next = (uintptr_t)values + (CODEC_CHUNK_ELEMS + at) * sizeof *values;
    __builtin_prefetch((const void *)next, 0, 2);
}

/* Reads a scale and the `bytes` of codes after it. NULL unless the scale is from 0 to `max`. */
static inline const uint8_t *get_scaled(reader *in, float *scale, float max, size_t bytes)
{
    const uint8_t *at = get_bytes(in, sizeof *scale + bytes);
    if (!at)
        return NULL;
    memcpy(scale, at, sizeof *scale);
    return *scale >= 0 && *scale <= max ? at + sizeof *scale : NULL;
}

/* Returns where the codes go. */
static inline uint8_t *put_scale(uint8_t *out, float scale)
{
    memcpy(out, &scale, sizeof scale);
    return out + sizeof scale;
}

/* A bitmap has a bit per element, from the low bit of its first byte. It is read and written up to
 * a word at a time, from an element `at` that is a multiple of WORD_BITS. */
#define WORD_BITS 32

static inline size_t bitmap_bytes(size_t len)
{
    return (len + 7) / 8;
}

static inline uint32_t bitmap_get(const uint8_t *bitmap, size_t at, size_t n)
{
    uint32_t word = 0;
    memcpy(&word, bitmap + at / 8, bitmap_bytes(n));
    return word;
}

static inline void bitmap_put(uint8_t *bitmap, size_t at, size_t n, uint32_t word)
{
    memcpy(bitmap + at / 8, &word, bitmap_bytes(n));
}
