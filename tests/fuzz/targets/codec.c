/* Values as they come off the wire: a frame's header, then its payload through zstd and a codec.
 * Every instruction set must accept the same payloads, and decode them to the same values. */
#include "tests/fuzz/target.h"
#include "wire/payload.h"

#include <math.h>
#include <stdlib.h>

static scratch *tools_with(const kernels *k)
{
    static scratch tools;
    REQUIRE(tools.pool || scratch_init(&tools, k));
    tools.kernels = k;
    return &tools;
}

/* Into a block of the exact size, where the sanitizer sees a write past the end. NULL if refused.
 */
static void *decode(const kernels *k, const frame *f, reader payload)
{
    size_t bytes = f->len_elems * dtype_size(f->dtype);
    void *room = malloc(bytes ? bytes : 1);
    slice in = {.data = (uint8_t *)payload.data, .len = payload.len}, values;
    fault err;
    REQUIRE(room);
    if (!accepted(payload_decode(tools_with(k), f, in, room, &values, &err), &err)) {
        free(room);
        return NULL;
    }
    REQUIRE(values.len == bytes);
    memmove(room, values.data, bytes);
    slice_drop(&values);
    return room;
}

static void require_alike(const float *a, const float *b, size_t len)
{
    for (size_t i = 0; i < len; i++)
        REQUIRE((a[i] == b[i] && signbit(a[i]) == signbit(b[i])) || (isnan(a[i]) && isnan(b[i])));
}

static void require_lossless(reader bytes, size_t width)
{
    lossless *z = tools_with(kernels_best())->lossless;
    uint8_t *packed = malloc(bytes.len), *back = malloc(bytes.len);
    REQUIRE(packed && back);
    size_t packed_len = lossless_compress(z, bytes.data, bytes.len, width, packed);
    if (packed_len > 0) {
        REQUIRE(lossless_expand(z, packed, packed_len, back, bytes.len) == bytes.len);
        REQUIRE(memcmp(back, bytes.data, bytes.len) == 0);
    }
    free(packed);
    free(back);
}

static void run(reader input)
{
    frame f = {FRAME_PUSH};
    f.dtype = get_u8(&input);
    f.codec = get_u8(&input);
    f.flags = get_u8(&input) & FLAG_ZSTD;
    f.len_elems = get_u32(&input);
    f.len_bytes = (uint32_t)input.len;
    uint8_t header[FRAME_HEADER_BYTES];
    frame_encode(&f, header);
    fault err;
    if (input.failed || !accepted(frame_decode(header, &f, &err), &err))
        return;

    void *expected = decode(kernels_scalar(), &f, input);
    for (size_t i = 1; f.codec != CODEC_NONE && kernels_available(i); i++) {
        void *got = decode(kernels_available(i), &f, input);
        REQUIRE(!got == !expected);
        if (got)
            require_alike(got, expected, f.len_elems);
        free(got);
    }
    free(expected);
    if (f.codec == CODEC_NONE && !f.flags && f.len_elems > 0)
        require_lossless(input, dtype_size(f.dtype));
}

static void sow_encoded(sow_fn *sow, codec_id codec, uint32_t len, bool zstd)
{
    scratch *tools = tools_with(kernels_best());
    frame f = {FRAME_PUSH, GKV_DTYPE_F32, .len_elems = len};
    slice payload;
    REQUIRE(slice_new(tools->pool, len * sizeof(float), &payload));
    for (uint32_t i = 0; i < len; i++)
        ((float *)payload.data)[i] = (float)(i % 7) - 3;
    REQUIRE(payload_encode(tools, &f, &payload, &(codec_params){codec, 0.5F, 0.1F}, NULL));
    if (zstd)
        payload_compress(tools, &f, &payload);
    writer w = {0};
    put_u8(&w, f.dtype);
    put_u8(&w, f.codec);
    put_u8(&w, (uint8_t)f.flags);
    put_u32(&w, len);
    put_bytes(&w, payload.data, payload.len);
    sow_writer(sow, &w);
    slice_drop(&payload);
}

static void seed(sow_fn *sow)
{
    for (int codec = 0; codec < CODEC_COUNT; codec++) {
        sow_encoded(sow, codec, 1, false);
        sow_encoded(sow, codec, 67, false);
        sow_encoded(sow, codec, 300, true);
        sow_encoded(sow, codec, CODEC_CHUNK_ELEMS + 33, codec <= CODEC_INT8);
    }
}

const fuzz_target fuzz_codec = {"codec", run, seed};
