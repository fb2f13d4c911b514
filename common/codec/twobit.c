/* 2bit, as in MXNet: an element that has reached the threshold sends it, with its sign. */
#include "codec/chunk.h"
#include "math/vector.h"

static size_t encoded_bytes(const codec_params *params, size_t len)
{
    (void)params;
    return sizeof(float) + 2 * bitmap_bytes(len);
}

INLINE vf32 level(vi32 up, vi32 down, float threshold)
{
    return BITS_AS(vf32,
                   (up & BITS_AS(int32_t, threshold)) | (down & BITS_AS(int32_t, -threshold)));
}

static void encode(const codec_params *params, float *values, size_t len, uint8_t *out)
{
    const float threshold = params->threshold;
    uint8_t *ups = put_scale(out, threshold), *downs = ups + bitmap_bytes(len);
    FOR_STEPS(first, count, len, WORD_BITS, {
        uint32_t up_word = 0, down_word = 0;
        FOR_VECTORS(at, n, count, {
            fetch_ahead(values, first + at);
            vf32 v = v_load(values, first + at, n);
            vi32 up = WHERE(v >= threshold), down = WHERE(v <= -threshold);
            up_word |= v_mask_to_bits(up) << at;
            down_word |= v_mask_to_bits(down) << at;
            v_store(values, first + at, n, v - level(up, down, threshold));
        });
        bitmap_put(ups, first, count, up_word);
        bitmap_put(downs, first, count, down_word);
    });
}

static bool decode(reader *in, float *out, size_t len)
{
    float threshold;
    const uint8_t *ups = get_scaled(in, &threshold, FLT_MAX, 2 * bitmap_bytes(len));
    if (!ups || threshold == 0)
        return false;
    const uint8_t *downs = ups + bitmap_bytes(len);
    uint32_t both = 0;
    FOR_STEPS(first, count, len, WORD_BITS, {
        uint32_t up_word = bitmap_get(ups, first, count);
        uint32_t down_word = bitmap_get(downs, first, count);
        both |= up_word & down_word;
        FOR_VECTORS(at, n, count, {
            vi32 up = v_bits_to_mask(up_word >> at), down = v_bits_to_mask(down_word >> at);
            v_store(out, first + at, n, level(up, down, threshold));
        });
    });
    return both == 0;
}

const chunk_codec ISA_NAME(codec_2bit) = {encoded_bytes, encode, decode};
