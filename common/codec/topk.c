/* topk: the k elements of largest magnitude in each chunk are sent exactly. Among equals, the
 * earlier wins. */
#include "codec/chunk.h"
#include "math/vector.h"

#define ENTRY_BYTES (sizeof(uint16_t) + sizeof(float))

/* How many maxima stand in for a chunk while a small k is sought. */
#define COLUMNS 256

static uint16_t k_of(const codec_params *params, size_t len)
{
    double k = (double)params->ratio * (double)len + 0.5;
    if (k >= (double)len)
        return (uint16_t)len;
    return k >= 1 ? (uint16_t)k : 1;
}

static size_t encoded_bytes(const codec_params *params, size_t len)
{
    return sizeof(uint16_t) + k_of(params, len) * ENTRY_BYTES;
}

/* Magnitudes are compared by their bits; see v_magnitude(). */
static size_t count_above(const float *values, size_t len, int32_t bound)
{
    vi32 count = {0};
    FOR_VECTORS(at, n, len, count -= WHERE(v_magnitude(v_load(values, at, n)) > bound));
    return (size_t)v_sum_across(count);
}

/* Finds, a bit at a time, a magnitude that at least k elements reach and at most k exceed. Counting
 * has no branch to mispredict, and no input can make it take more than 31 passes. */
static int32_t find_cut(const float *values, size_t len, size_t k)
{
    int32_t cut = 0;
    size_t reach = len;
    for (int32_t bit = 1 << 30; bit > 0 && reach > k; bit >>= 1) {
        size_t count = count_above(values, len, (cut | bit) - 1);
        if (count >= k) {
            cut |= bit;
            reach = count;
        }
    }
    return cut;
}

/* The lanes of elements [at, at + n) whose magnitude is above `bound`. */
INLINE uint32_t lanes_above(const float *values, size_t at, size_t n, int32_t bound)
{
    return v_mask_to_bits(WHERE(v_magnitude(v_load(values, at, n)) > bound)) & ((1U << n) - 1);
}

/* A magnitude that at least k elements reach, since the maxima of k columns do. Few others do. */
static int32_t find_floor(const float *values, size_t len, size_t k)
{
    float maxima[COLUMNS];
    for (size_t column = 0; column < COLUMNS; column += LANES) {
        vi32 peak = {0};
        for (size_t at = column; at + LANES <= len; at += COLUMNS)
            peak = v_max(peak, v_magnitude(v_load(values, at, LANES)));
        v_store(maxima, column, LANES, BITS_AS(vf32, peak));
    }
    return find_cut(maxima, COLUMNS, k);
}

/* find_cut() of the chunk, and how many of the elements equal to it are among the k. */
static int32_t choose(const float *values, size_t len, size_t k, size_t *ties)
{
    float shortlist[CODEC_CHUNK_ELEMS];
    int32_t floor = 0;
    if (k <= COLUMNS && len > 2 * COLUMNS) {
        floor = find_floor(values, len, k);
        size_t count = 0;
        FOR_VECTORS(at, n, len, {
            for (uint32_t lanes = lanes_above(values, at, n, floor); lanes; lanes &= lanes - 1)
                shortlist[count++] = values[at + (size_t)__builtin_ctz(lanes)];
        });
        values = shortlist;
        len = count;
    }
    int32_t cut = find_cut(values, len, k);
    cut = cut > floor ? cut : floor;
    *ties = k - count_above(values, len, cut);
    return cut;
}

static void encode(const codec_params *params, float *values, size_t len, uint8_t *out)
{
    const uint16_t k = k_of(params, len);
    memcpy(out, &k, sizeof k);
    uint8_t *indices = out + sizeof k, *sent = indices + k * sizeof(uint16_t);

    size_t ties;
    const int32_t cut = choose(values, len, k, &ties);
    FOR_VECTORS(at, n, len, {
        fetch_ahead(values, at);
        for (uint32_t lanes = lanes_above(values, at, n, cut - (ties > 0)); lanes;
             lanes &= lanes - 1) {
            uint16_t index = (uint16_t)(at + (size_t)__builtin_ctz(lanes));
            if ((BITS_AS(int32_t, values[index]) & F32_MAGNITUDE) == cut) {
                if (ties == 0)
                    continue;
                ties--;
            }
            indices = mempcpy(indices, &index, sizeof index);
            sent = mempcpy(sent, &values[index], sizeof(float));
            values[index] = 0;
        }
    });
}

static bool decode(reader *in, float *out, size_t len)
{
    const size_t k = get_u16(in);
    const uint8_t *indices = get_bytes(in, k * ENTRY_BYTES);
    if (!indices || k == 0)
        return false;
    const uint8_t *sent = indices + k * sizeof(uint16_t);

    memset(out, 0, len * sizeof *out);
    size_t next = 0;
    for (size_t i = 0; i < k; i++) {
        uint16_t index;
        memcpy(&index, indices + i * sizeof index, sizeof index);
        if (index < next || index >= len)
            return false;
        memcpy(&out[index], sent + i * sizeof *out, sizeof *out);
        if (!(fabsf(out[index]) <= FEEDBACK_LIMIT))
            return false;
        next = (size_t)index + 1;
    }
    return true;
}

const chunk_codec ISA_NAME(codec_topk) = {encoded_bytes, encode, decode};
