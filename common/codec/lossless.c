/* docs/dev/formats.md has the byte layout. */
#include "codec/lossless.h"

#include "base/bytes.h"
#include "base/util.h"

#include <stdlib.h>
#include <zstd.h>

#define SAMPLE_RUNS 32
#define SAMPLE_RUN_BYTES 16

/* Two bytes of noise are equal once in 256 times. A plane is worth trying if its bytes are equal
 * more often than once in this many. */
#define WORTH_ODDS 160

struct lossless {
    ZSTD_CCtx *compressor;
    ZSTD_DCtx *expander;
    uint8_t *planes;
    size_t planes_bytes;
};

lossless *lossless_new(void)
{
    return calloc(1, sizeof(lossless));
}

void lossless_free(lossless *z)
{
    if (!z)
        return;
    ZSTD_freeCCtx(z->compressor);
    ZSTD_freeDCtx(z->expander);
    free(z->planes);
    free(z);
}

static bool reserve_planes(lossless *z, size_t bytes)
{
    if (bytes > z->planes_bytes) {
        free(z->planes);
        z->planes = malloc(bytes);
        z->planes_bytes = z->planes ? bytes : 0;
    }
    return z->planes != NULL;
}

static bool reserve_compressor(lossless *z)
{
    if (z->compressor)
        return true;
    z->compressor = ZSTD_createCCtx();
    if (!z->compressor)
        return false;
    /* In a plane of exponents, short matches are chance and cost more than their literals. This
     * finds little but runs, and leaves the rest to the entropy coder. */
    ZSTD_CCtx_setParameter(z->compressor, ZSTD_c_compressionLevel, 1);
    ZSTD_CCtx_setParameter(z->compressor, ZSTD_c_minMatch, 7);
    ZSTD_CCtx_setParameter(z->compressor, ZSTD_c_hashLog, 6);
    return true;
}

static bool valid_width(size_t width)
{
    return width == 1 || width == 2 || width == 4 || width == 8;
}

/* Sorts `len` elements into planes or, with `join`, back. */
static inline __attribute__((always_inline)) void transpose_as(bool join, size_t width,
                                                               uint8_t *restrict to,
                                                               const uint8_t *restrict from,
                                                               size_t len)
{
    for (size_t i = 0; i < len; i++) {
#pragma GCC unroll 8
        for (size_t plane = 0; plane < width; plane++) {
            size_t in_element = i * width + plane, in_plane = plane * len + i;
            to[join ? in_element : in_plane] = from[join ? in_plane : in_element];
        }
    }
}

/* The compiler vectorizes the loop only where the width is a constant. */
static inline __attribute__((always_inline)) void transpose(bool join, size_t width, uint8_t *to,
                                                            const uint8_t *from, size_t len)
{
    if (width == 8)
        transpose_as(join, 8, to, from, len);
    else if (width == 4)
        transpose_as(join, 4, to, from, len);
    else if (width == 2)
        transpose_as(join, 2, to, from, len);
    else
        memcpy(to, from, len);
}

/* Judges by how often two bytes of a sample are equal, which costs far less than trying. */
static bool looks_compressible(const uint8_t *plane, size_t len)
{
    const size_t stride = max_u64(len / SAMPLE_RUNS, SAMPLE_RUN_BYTES);
    uint16_t seen[256] = {0};
    size_t samples = 0, equal_pairs = 0;
    for (size_t run = 0; run + SAMPLE_RUN_BYTES <= len; run += stride)
        for (size_t i = run; i < run + SAMPLE_RUN_BYTES; i++, samples++)
            equal_pairs += seen[plane[i]]++;
    return equal_pairs * WORTH_ODDS > samples * (samples - 1) / 2;
}

/* Appends a plane after its size. False if it does not fit. */
static bool put_plane(lossless *z, const uint8_t *plane, size_t len, uint8_t **at, uint8_t *end)
{
    uint32_t size = (uint32_t)len;
    if ((size_t)(end - *at) < sizeof size)
        return false;
    uint8_t *body = *at + sizeof size;
    const size_t room = (size_t)(end - body);
    if (looks_compressible(plane, len)) {
        size_t packed = ZSTD_compress2(z->compressor, body, min_u64(room, len - 1), plane, len);
        if (!ZSTD_isError(packed))
            size = (uint32_t)packed;
    }
    if (size > room)
        return false;
    if (size == len)
        memcpy(body, plane, len);
    memcpy(*at, &size, sizeof size);
    *at = body + size;
    return true;
}

size_t lossless_compress(lossless *z, const uint8_t *in, size_t in_bytes, size_t width,
                         uint8_t *out)
{
    if (!valid_width(width) || in_bytes < SAMPLE_RUN_BYTES * width || in_bytes > UINT32_MAX ||
        !reserve_compressor(z) || !reserve_planes(z, in_bytes))
        return 0;
    const size_t len = in_bytes / width, rest = in_bytes % width;
    transpose(false, width, z->planes, in, len);

    out[0] = (uint8_t)width;
    uint8_t *at = mempcpy(out + 1, &(uint32_t){(uint32_t)in_bytes}, sizeof(uint32_t));
    at = mempcpy(at, in + len * width, rest);
    for (size_t plane = 0; plane < width; plane++)
        if (!put_plane(z, z->planes + plane * len, len, &at, out + in_bytes - 1))
            return 0;
    return (size_t)(at - out);
}

static bool get_plane(lossless *z, reader *in, uint8_t *plane, size_t len)
{
    const size_t size = get_u32(in);
    const uint8_t *body = get_bytes(in, size);
    if (!body || size > len)
        return false;
    if (size < len)
        return ZSTD_decompressDCtx(z->expander, plane, len, body, size) == len;
    memcpy(plane, body, len);
    return true;
}

bool lossless_reserve(lossless *z, size_t bytes)
{
    if (!z->expander)
        z->expander = ZSTD_createDCtx();
    return z->expander && reserve_planes(z, max_u64(bytes, 1));
}

size_t lossless_expand(lossless *z, const uint8_t *in, size_t in_bytes, uint8_t *out,
                       size_t out_capacity)
{
    reader r = {in, in_bytes};
    const size_t width = get_u8(&r), out_bytes = get_u32(&r);
    if (!valid_width(width) || out_bytes < width || out_bytes > out_capacity)
        return 0;
    const size_t len = out_bytes / width, rest = out_bytes % width;
    const uint8_t *rest_bytes = get_bytes(&r, rest);
    if (!rest_bytes || !lossless_reserve(z, out_bytes))
        return 0;
    for (size_t plane = 0; plane < width; plane++)
        if (!get_plane(z, &r, z->planes + plane * len, len))
            return 0;
    if (r.len > 0)
        return 0;
    transpose(true, width, out, z->planes, len);
    memcpy(out + len * width, rest_bytes, rest);
    return out_bytes;
}
