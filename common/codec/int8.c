/* int8: each block is scaled so that its largest magnitude becomes 127, and rounded. */
#include "codec/steps.h"

#define MAX_CODE 127

static size_t encoded_bytes(const codec_params *params, size_t len)
{
    (void)params;
    return ceil_div(len, BLOCK_ELEMS) * sizeof(float) + len;
}

INLINE uint8_t *encode_block(float *values, size_t len, uint8_t *out)
{
    const steps s = steps_of(values, len, MAX_CODE);
    out = put_scale(out, s.scale);
    FOR_VECTORS(at, n, len, put_codes(out, at, n, steps_take(s, values, at, n)));
    return out + len;
}

static void encode(const codec_params *params, float *values, size_t len, uint8_t *out)
{
    (void)params;
    FOR_STEPS(at, n, len, BLOCK_ELEMS, out = encode_block(values + at, n, out));
}

INLINE bool decode_block(reader *in, float *out, size_t len)
{
    float scale;
    const uint8_t *bytes = get_scaled(in, &scale, FEEDBACK_LIMIT / MAX_CODE, len);
    if (!bytes)
        return false;
    FOR_VECTORS(at, n, len, v_store(out, at, n, get_codes(bytes, at, n) * scale));
    return true;
}

static bool decode(reader *in, float *out, size_t len)
{
    bool ok = true;
    FOR_STEPS(at, n, len, BLOCK_ELEMS, ok = ok && decode_block(in, out + at, n));
    return ok;
}

const chunk_codec ISA_NAME(codec_int8) = {encoded_bytes, encode, decode};
