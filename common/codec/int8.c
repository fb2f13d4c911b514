/* int8: each block is scaled so that its largest magnitude becomes 127, and rounded. */
#include "codec/chunk.h"
#include "math/vector.h"

#define MAX_CODE 127

/* Adding this to a small float rounds it to nearest even, and leaves the integer in the low bits.
 */
#define ROUNDER 0x1.8p23f

static size_t encoded_bytes(const codec_params *params, size_t len)
{
    (void)params;
    return ceil_div(len, BLOCK_ELEMS) * sizeof(float) + len;
}

INLINE uint8_t *encode_block(float *values, size_t len, uint8_t *out)
{
    vi32 peak = {0};
    FOR_VECTORS(at, n, len, peak = v_max(peak, v_magnitude(v_load(values, at, n))));
    float scale = BITS_AS(float, v_max_across(peak)) / MAX_CODE;
    if (scale < FLT_MIN) /* its inverse could overflow; the block waits in the residual */
        scale = 0;
    const float inverse = scale > 0 ? 1 / scale : 0;

    out = put_scale(out, scale);
    FOR_VECTORS(at, n, len, {
        fetch_ahead(values, at);
        vf32 v = v_load(values, at, n), shifted = v * inverse + ROUNDER;
        vi8 codes = v_narrow_i8(BITS_AS(vi32, shifted) - BITS_AS(int32_t, ROUNDER));
        V_WRITE(codes, int8_t, out, at, n);
        v_store(values, at, n, v - (shifted - ROUNDER) * scale);
    });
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
    FOR_VECTORS(at, n, len, {
        vi8 codes;
        V_READ(codes, int8_t, bytes, at, n);
        v_store(out, at, n, v_widen_i8(codes) * scale);
    });
    return true;
}

static bool decode(reader *in, float *out, size_t len)
{
    bool ok = true;
    FOR_STEPS(at, n, len, BLOCK_ELEMS, ok = ok && decode_block(in, out + at, n));
    return ok;
}

const chunk_codec ISA_NAME(codec_int8) = {encoded_bytes, encode, decode};
