/* int4: each block is scaled so that its largest magnitude becomes 7, and rounded.
 *
 * A byte is 16 times a code from the first half of the block, plus one from the second half. Pairs
 * of neighbours would need a shuffle, which differs with the width of a vector. */
#include "codec/steps.h"

#define MAX_CODE 7
#define RADIX 16

static size_t encoded_bytes(const codec_params *params, size_t len)
{
    (void)params;
    return ceil_div(len, BLOCK_ELEMS) * sizeof(float) + ceil_div(len, 2);
}

INLINE uint8_t *encode_block(float *values, size_t len, uint8_t *out)
{
    const steps s = steps_of(values, len, MAX_CODE);
    const size_t half = len / 2;
    out = put_scale(out, s.scale);
    FOR_VECTORS(at, n, half, {
        vf32 high = steps_take(s, values, at, n), low = steps_take(s, values, half + at, n);
        put_codes(out, at, n, high * RADIX + low);
    });
    if (len % 2)
        put_codes(out, half, 1, steps_take(s, values, len - 1, 1) * RADIX);
    return out + ceil_div(len, 2);
}

static void encode(const codec_params *params, float *values, size_t len, uint8_t *out)
{
    (void)params;
    FOR_STEPS(at, n, len, BLOCK_ELEMS, out = encode_block(values + at, n, out));
}

INLINE vf32 high_codes(vf32 pairs)
{
    return nearest_whole(pairs * (1.0f / RADIX));
}

INLINE bool decode_block(reader *in, float *out, size_t len)
{
    float scale;
    const uint8_t *bytes = get_scaled(in, &scale, FEEDBACK_LIMIT / MAX_CODE, ceil_div(len, 2));
    if (!bytes)
        return false;
    const size_t half = len / 2;
    FOR_VECTORS(at, n, half, {
        vf32 pairs = get_codes(bytes, at, n), high = high_codes(pairs);
        v_store(out, at, n, high * scale);
        v_store(out, half + at, n, (pairs - high * RADIX) * scale);
    });
    if (len % 2)
        v_store(out, len - 1, 1, high_codes(get_codes(bytes, half, 1)) * scale);
    return true;
}

static bool decode(reader *in, float *out, size_t len)
{
    bool ok = true;
    FOR_STEPS(at, n, len, BLOCK_ELEMS, ok = ok && decode_block(in, out + at, n));
    return ok;
}

const chunk_codec ISA_NAME(codec_int4) = {encoded_bytes, encode, decode};
