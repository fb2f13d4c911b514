/* 1bit: each element sends its sign, and each block the mean of its magnitudes. */
#include "codec/chunk.h"
#include "math/vector.h"

/* Magnitudes are summed in this many columns whatever the width of a vector, so that every
 * instruction set rounds alike. */
#define COLUMNS 16

static size_t encoded_bytes(const codec_params *params, size_t len)
{
    (void)params;
    return ceil_div(len, BLOCK_ELEMS) * sizeof(float) + bitmap_bytes(len);
}

INLINE float mean_magnitude(const float *values, size_t len)
{
    vf32 sums[COLUMNS / LANES] = {0};
    FOR_STEPS(row, count, len, COLUMNS,
              FOR_VECTORS(at, n, count, sums[at / LANES] += v_abs(v_load(values, row + at, n))));

    float columns[COLUMNS];
    memcpy(columns, sums, sizeof columns);
    float total = 0;
    for (size_t i = 0; i < COLUMNS; i += 4)
        total += (columns[i] + columns[i + 1]) + (columns[i + 2] + columns[i + 3]);
    return total / (float)len;
}

INLINE vf32 level(vi32 negative, float scale)
{
    return BITS_AS(vf32, (negative & INT32_MIN) | BITS_AS(int32_t, scale));
}

INLINE uint8_t *encode_block(float *values, size_t len, uint8_t *out)
{
    const float scale = mean_magnitude(values, len);
    out = put_scale(out, scale);
    FOR_STEPS(first, count, len, WORD_BITS, {
        uint32_t word = 0;
        FOR_VECTORS(at, n, count, {
            fetch_ahead(values, first + at);
            vf32 v = v_load(values, first + at, n);
            vi32 negative = WHERE(v < 0);
            word |= v_mask_to_bits(negative) << at;
            v_store(values, first + at, n, v - level(negative, scale));
        });
        bitmap_put(out, first, count, word);
    });
    return out + bitmap_bytes(len);
}

static void encode(const codec_params *params, float *values, size_t len, uint8_t *out)
{
    (void)params;
    FOR_STEPS(at, n, len, BLOCK_ELEMS, out = encode_block(values + at, n, out));
}

INLINE bool decode_block(reader *in, float *out, size_t len)
{
    float scale;
    const uint8_t *signs = get_scaled(in, &scale, FEEDBACK_LIMIT, bitmap_bytes(len));
    if (!signs)
        return false;
    FOR_STEPS(first, count, len, WORD_BITS, {
        uint32_t word = bitmap_get(signs, first, count);
        FOR_VECTORS(at, n, count,
                    v_store(out, first + at, n, level(v_bits_to_mask(word >> at), scale)));
    });
    return true;
}

static bool decode(reader *in, float *out, size_t len)
{
    bool ok = true;
    FOR_STEPS(at, n, len, BLOCK_ELEMS, ok = ok && decode_block(in, out + at, n));
    return ok;
}

const chunk_codec ISA_NAME(codec_1bit) = {encoded_bytes, encode, decode};
