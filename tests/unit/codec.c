#include "codec/codec.h"

#include "base/util.h"
#include "tests/twins/sample.h"

#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

TestSuite(codec, .timeout = 60);

#define LEN (2 * CODEC_CHUNK_ELEMS + 301)
#define BLOCK 256

static uint64_t seed = 1;
static float in[LEN], residual[LEN], out[LEN];
static uint8_t wire[8 * LEN];

static codec_params usual(codec_id id)
{
    return (codec_params){id, 0.5f, 0.01f};
}

/* From `in`, through `wire`, to `out`. Returns the encoded size. */
static size_t round_trip(codec_params params, float *feedback, size_t len)
{
    size_t bytes = codec_encoded_bytes(&params, len);
    cr_assert(codec_encode(kernels_best(), &params, in, feedback, len, wire));
    cr_assert(codec_decode(kernels_best(), params.id, wire, bytes, out, len));
    return bytes;
}

static void fill(sample_kind kind)
{
    sample_fill(&seed, kind, GKV_DTYPE_F32, in, LEN);
}

Test(codec, names_and_kinds)
{
    const char *const names[] = {"none", "fp16", "bf16", "int8", "2bit", "1bit", "topk", "int4"};
    for (codec_id id = 0; id < CODEC_COUNT; id++) {
        cr_assert_str_eq(codec_name((int)id), names[id]);
        cr_assert_eq(codec_is_cast(id), id == CODEC_FP16 || id == CODEC_BF16);
    }
    cr_assert(!codec_name(-1) && !codec_name(CODEC_COUNT));
    cr_assert_not(codec_decode(kernels_best(), CODEC_COUNT, wire, 0, out, 0));
}

static void check_layout(codec_params params, const float values[3], const char *want, size_t bytes)
{
    memcpy(in, values, 3 * sizeof *values);
    cr_assert_eq(round_trip(params, NULL, 3), bytes);
    cr_assert_arr_eq(wire, want, bytes, "%s", codec_name((int)params.id));
}

Test(codec, bytes_are_laid_out_as_documented)
{
    const float values[] = {1, -2, 0};
    check_layout(usual(CODEC_FP16), values, "\0\x3c\0\xc0\0\0", 6);
    check_layout(usual(CODEC_BF16), values, "\x80\x3f\0\xc0\0\0", 6);
    check_layout(usual(CODEC_INT8), (float[]){-254, 5, 7}, "\0\0\0\x40\x81\2\4", 7);
    check_layout(usual(CODEC_INT4), (float[]){-14, 5, 7}, "\0\0\0\x40\x92\x40", 6);
    check_layout(usual(CODEC_2BIT), values, "\0\0\0\x3f\1\2", 6);
    check_layout(usual(CODEC_1BIT), values, "\0\0\x80\x3f\2", 5);
    check_layout((codec_params){CODEC_TOPK, .ratio = 0.6f}, values,
                 "\2\0\0\0\1\0\0\0\x80\x3f\0\0\0\xc0", 14);
}

Test(codec, shrinks_as_much_as_promised)
{
    const double ratios[CODEC_COUNT] = {1, 2, 2, 3.9, 15.9, 28, 66, 7.7};
    for (codec_id id = 0; id < CODEC_COUNT; id++) {
        codec_params params = usual(id);
        cr_assert_leq(codec_encoded_bytes(&params, MIB) * ratios[id], 4 * MIB);
        cr_assert_eq(codec_encoded_bytes(&params, 0), 0);
    }
}

Test(codec, 2bit_gives_mxnets_values)
{
    const float pushes[] = {0, 0.4f, 0.1f, 0.2f, 0.3f, 0.5f},
                totals[] = {0, 0, 0.5f, 0.5f, 1, 1.5f};
    float up = 0, down = 0;
    for (size_t i = 0; i < COUNT_OF(pushes); i++) {
        in[0] = pushes[i];
        in[1] = -pushes[i];
        round_trip(usual(CODEC_2BIT), residual, 2);
        up += out[0];
        down += out[1];
        cr_assert(up == totals[i] && down == -totals[i], "push %zu", i);
    }
}

Test(codec, int8_int4_and_1bit_scale_each_block_by_itself)
{
    fill(SAMPLE_BELL);
    static double peak[LEN / BLOCK + 1], mean[LEN / BLOCK + 1];
    for (size_t i = 0; i < LEN; i++) {
        in[i] = ldexpf(in[i], 3 * (int)(i / BLOCK) - 50);
        peak[i / BLOCK] = fmax(peak[i / BLOCK], fabsf(in[i]));
        mean[i / BLOCK] += (double)fabsf(in[i]) / (double)min_u64(BLOCK, LEN - i / BLOCK * BLOCK);
    }
    round_trip(usual(CODEC_INT8), NULL, LEN);
    for (size_t i = 0; i < LEN; i++)
        if (!(fabsf(out[i] - in[i]) <= peak[i / BLOCK] / 127 * 0.5001))
            cr_assert_fail("int8 at %zu: %g for %g", i, out[i], in[i]);
    round_trip(usual(CODEC_INT4), NULL, LEN);
    for (size_t i = 0; i < LEN; i++)
        if (!(fabsf(out[i] - in[i]) <= peak[i / BLOCK] / 7 * 0.5001))
            cr_assert_fail("int4 at %zu: %g for %g", i, out[i], in[i]);
    round_trip(usual(CODEC_1BIT), NULL, LEN);
    for (size_t i = 0; i < LEN; i++)
        if (!(fabs(out[i] / copysign(mean[i / BLOCK], in[i]) - 1) < 1e-6))
            cr_assert_fail("1bit at %zu: %g for %g", i, out[i], in[i]);
}

Test(codec, int4_carries_every_pair_of_codes_at_every_length)
{
    for (size_t len = 3; len <= BLOCK; len++) {
        for (size_t shift = 0; shift < 15; shift++) {
            for (size_t i = 0; i < len; i++)
                in[i] = (float)((i < len / 2 ? i : i + shift) % 15) - 7;
            cr_assert_eq(round_trip(usual(CODEC_INT4), NULL, len), 4 + (len + 1) / 2);
            cr_assert_arr_eq(out, in, len * sizeof *in, "%zu elements", len);
        }
    }
}

static int by_magnitude_then_index(const void *a, const void *b)
{
    const size_t i = *(const size_t *)a, j = *(const size_t *)b;
    if (fabsf(in[i]) != fabsf(in[j]))
        return fabsf(in[i]) > fabsf(in[j]) ? -1 : 1;
    return i < j ? -1 : 1;
}

Test(codec, topk_sends_what_a_sort_puts_first)
{
    const float ratios[] = {1e-9f, 0.01f, 0.1f, 0.7f, 1};
    for (sample_kind kind = SAMPLE_BELL; kind <= SAMPLE_TINY; kind++) {
        for (size_t r = 0; r < COUNT_OF(ratios); r++) {
            fill(kind);
            round_trip((codec_params){CODEC_TOPK, .ratio = ratios[r]}, NULL, LEN);
            for (size_t first = 0; first < LEN; first += CODEC_CHUNK_ELEMS) {
                size_t order[CODEC_CHUNK_ELEMS], n = min_u64(CODEC_CHUNK_ELEMS, LEN - first);
                for (size_t i = 0; i < n; i++)
                    order[i] = first + i;
                qsort(order, n, sizeof *order, by_magnitude_then_index);
                const size_t k = max_u64(1, (size_t)lround((double)ratios[r] * (double)n));
                for (size_t i = 0; i < n; i++)
                    if (out[order[i]] != (i < k ? in[order[i]] : 0))
                        cr_assert_fail("ratio %g, kind %d, place %zu", ratios[r], (int)kind, i);
            }
        }
    }
}

Test(codec, topk_loses_nothing_of_a_sparse_chunk)
{
    for (size_t i = 5; i < CODEC_CHUNK_ELEMS; i += BLOCK)
        in[i] = -1.0f / (float)i;
    in[CODEC_CHUNK_ELEMS - 1] = 0x1p-149f;
    round_trip(usual(CODEC_TOPK), NULL, LEN);
    cr_assert_arr_eq(out, in, sizeof in);
}

Test(codec, the_residual_is_exactly_what_was_not_sent)
{
    static float owed[LEN];
    for (codec_id id = CODEC_INT8; id < CODEC_COUNT; id++) {
        for (sample_kind kind = SAMPLE_BELL; kind <= SAMPLE_TINY; kind++) {
            memset(residual, 0, sizeof residual);
            for (int step = 0; step < 3; step++) {
                fill(kind);
                for (size_t i = 0; i < LEN; i++)
                    owed[i] = residual[i] + in[i];
                round_trip(usual(id), residual, LEN);
                for (size_t i = 0; i < LEN; i++)
                    if (residual[i] != owed[i] - out[i])
                        cr_assert_fail("%s at %zu", codec_name((int)id), i);
            }
        }
    }
}

Test(codec, chunks_encode_alike_however_they_are_grouped)
{
    static uint8_t part[sizeof wire];
    fill(SAMPLE_BELL);
    for (codec_id id = 0; id < CODEC_COUNT; id++) {
        const codec_params params = usual(id);
        const size_t cut = CODEC_CHUNK_ELEMS, head = codec_encoded_bytes(&params, cut);
        const size_t bytes = round_trip(params, NULL, LEN);
        cr_assert(codec_encode(kernels_best(), &params, in, NULL, cut, part));
        cr_assert(codec_encode(kernels_best(), &params, in + cut, NULL, LEN - cut, part + head));
        cr_assert_arr_eq(part, wire, bytes);
    }
}

Test(codec, a_value_out_of_range_is_refused_and_changes_nothing)
{
    static const float zeros[LEN];
    fill(SAMPLE_BELL);
    for (codec_id id = 0; id < CODEC_COUNT; id++) {
        const codec_params params = usual(id);
        const float bad[] = {NAN, INFINITY, -nextafterf((float)codec_limit(id), INFINITY)};
        for (size_t i = 0; i < COUNT_OF(bad); i++) {
            in[LEN - 1] = bad[i];
            cr_assert_not(codec_encode(kernels_best(), &params, in, residual, LEN, wire));
            cr_assert_arr_eq(residual, zeros, sizeof zeros);
        }
    }
}

Test(codec, values_at_the_limit_stay_finite_for_good)
{
    for (codec_id id = 0; id < CODEC_COUNT; id++) {
        for (size_t i = 0; i < LEN; i++) {
            in[i] = (float)codec_limit(id) * (i % 3 ? 1.0f : -1.0f);
            residual[i] = copysignf(3.4e38f, in[i]);
        }
        for (int step = 0; step < 3; step++) {
            round_trip(usual(id), residual, LEN);
            cr_assert(kernels_scalar()->within(GKV_DTYPE_F32, residual, INFINITY, LEN));
            cr_assert(kernels_scalar()->within(GKV_DTYPE_F32, out, INFINITY, LEN));
        }
    }
}

/* On arrays of the exact size, so that a sanitizer sees any stray access. */
static bool decodes(codec_id id, const void *bytes, size_t size, size_t len)
{
    uint8_t *copy = malloc(max_u64(size, 1));
    float *values = malloc(len * sizeof *values);
    if (!copy || !values)
        abort();
    bool ok = codec_decode(kernels_best(), id, memcpy(copy, bytes, size), size, values, len);
    if (ok && id >= CODEC_INT8 && !kernels_best()->within(GKV_DTYPE_F32, values, INFINITY, len))
        cr_expect_fail("%s decoded a value that is not finite", codec_name((int)id));
    free(copy);
    free(values);
    return ok;
}

Test(codec, cut_short_extended_or_damaged_input_is_safe)
{
    const size_t len = 301;
    fill(SAMPLE_BELL);
    for (codec_id id = 0; id < CODEC_COUNT; id++) {
        const size_t bytes = round_trip(usual(id), NULL, len);
        for (size_t size = 0; size < bytes + 9; size++)
            if (decodes(id, wire, size, len) != (size == bytes))
                cr_assert_fail("%s, %zu bytes of %zu", codec_name((int)id), size, bytes);
        for (int i = 0; i < 3000; i++) {
            if (i % 4 == 0)
                codec_encode(kernels_best(), (codec_params[]){usual(id)}, in, NULL, len, wire);
            uint64_t bits = sample_bits(&seed);
            wire[(bits >> 8) % bytes] = (uint8_t)bits;
            decodes(id, wire, bytes, len);
        }
    }
}

Test(codec, bad_scales_are_refused)
{
    const float scales[] = {1, NAN, INFINITY, -1};
    for (codec_id id = CODEC_INT8; id < CODEC_COUNT; id++) {
        if (id == CODEC_TOPK)
            continue;
        const size_t bytes = round_trip(usual(id), NULL, 5);
        for (size_t i = 0; i < COUNT_OF(scales); i++)
            cr_assert_eq(decodes(id, memcpy(wire, &scales[i], 4), bytes, 5), i == 0);
    }
    cr_assert_not(decodes(CODEC_INT8, "\xff\xff\x7f\x7f\2", 5, 1), "the product overflows");
    cr_assert_not(decodes(CODEC_INT4, "\xff\xff\x7f\x7f\x20", 5, 1), "the product overflows");
    cr_assert_not(decodes(CODEC_2BIT, "\0\0\0\x3f\1\1", 6, 1), "both up and down");
}

Test(codec, bad_topk_entries_are_refused)
{
    cr_assert(decodes(CODEC_TOPK, "\2\0\1\0\2\0AAAABBBB", 14, 3));
    cr_assert_not(decodes(CODEC_TOPK, "\2\0\1\0\3\0AAAABBBB", 14, 3), "an index past the end");
    cr_assert_not(decodes(CODEC_TOPK, "\2\0\1\0\1\0AAAABBBB", 14, 3), "an index twice");
    cr_assert_not(decodes(CODEC_TOPK, "\1\0\1\0\0\0\x80\x7f", 8, 3), "infinity");
    cr_assert_not(decodes(CODEC_TOPK, "\0\0", 2, 3), "no entry");
}
