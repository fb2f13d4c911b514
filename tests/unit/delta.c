/* Deltas against a plain twin, which is written from docs/dev/formats.md. */
#include "codec/delta.h"

#include "base/bytes.h"
#include "base/util.h"
#include "tests/twins/sample.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <zstd.h>

#define MAX_SETS 4
#define GUARD 0xa5

static uint64_t seed = 1;
static delta_coder *coders[MAX_SETS + 1]; /* one for each instruction set */
static uint8_t base[DELTA_MAX_BYTES], values[DELTA_MAX_BYTES];

static void start(void)
{
    for (size_t i = 0; i < MAX_SETS && kernels_available(i); i++)
        cr_assert(coders[i] = delta_coder_new(kernels_available(i)));
}

static void finish(void)
{
    for (size_t i = 0; coders[i]; i++)
        delta_coder_free(coders[i]);
}

TestSuite(delta, .init = start, .fini = finish, .timeout = 60);

static uint64_t load(const uint8_t *page, uint32_t width, size_t index)
{
    uint64_t bits = 0;
    for (size_t i = 0; i < width; i++)
        bits |= (uint64_t)page[index * width + i] << 8 * i;
    return bits;
}

static void store(uint8_t *page, uint32_t width, size_t index, uint64_t bits)
{
    for (size_t i = 0; i < width; i++)
        page[index * width + i] = (uint8_t)(bits >> 8 * i);
}

static void twin_encode(page_shape s, writer *gaps, writer *differences)
{
    const uint64_t all = UINT64_MAX >> (64 - 8 * s.width);
    size_t gap = 0;
    for (size_t i = 0; i < s.bytes / s.width; i++) {
        const uint64_t up = (load(values, s.width, i) - load(base, s.width, i)) & all;
        if (up == 0) {
            gap++;
            continue;
        }
        for (; gap >= 255; gap -= 255)
            put_u8(gaps, 255);
        put_u8(gaps, (uint8_t)gap);
        gap = 0;
        uint64_t code = up <= all / 2 ? 2 * up : 2 * (-up & all) - 1;
        for (; code >= 128; code /= 128)
            put_u8(differences, (uint8_t)(128 + code % 128));
        put_u8(differences, (uint8_t)code);
    }
}

static bool next_stream_is(reader *in, const writer *expected)
{
    static uint8_t expanded[2 * DELTA_MAX_BYTES];
    const uint32_t head = get_u32(in);
    size_t len = head / 2;
    const uint8_t *body = get_bytes(in, len);
    if (body && head % 2) {
        len = ZSTD_decompress(expanded, sizeof expanded, body, len);
        body = expanded;
    }
    return body && len == expected->len && memcmp(body, expected->data, len) == 0;
}

/* A copy at an odd address, which ends where its block does, so that ASan sees a read past it. */
static uint8_t *misaligned(const uint8_t *page, size_t bytes, size_t by)
{
    uint8_t *block = malloc(by + bytes);
    cr_assert(block);
    memset(block, GUARD, by);
    return memcpy(block + by, page, bytes);
}

static void check_sparse(delta_coder *c, page_shape s, delta d)
{
    writer gaps = {0}, differences = {0};
    twin_encode(s, &gaps, &differences);
    reader in = {d.data, d.len};
    if (!next_stream_is(&in, &gaps) || !next_stream_is(&in, &differences) || in.len > 0 ||
        d.len >= s.bytes)
        cr_assert_fail("%u bytes of width %u are encoded wrongly", s.bytes, s.width);
    writer_fini(&gaps);
    writer_fini(&differences);

    uint8_t *sent = misaligned(d.data, d.len, 1), *page = misaligned(base, s.bytes, 5);
    if (!delta_apply(c, s, page, sent, d.len) || memcmp(page, values, s.bytes) != 0)
        cr_assert_fail("%u bytes of width %u do not come back", s.bytes, s.width);
    free(sent - 1);
    free(page - 5);
}

/* Takes `base` to `values` in each way and on every instruction set, which must all agree. */
static delta check(page_shape s)
{
    const size_t by = 1 + sample_bits(&seed) % 64;
    const delta first = delta_encode(coders[0], s, base, values);
    cr_assert_eq(first.kind == DELTA_NONE, memcmp(base, values, s.bytes) == 0);
    for (size_t i = 0; coders[i]; i++)
        for (int advances = 0; advances <= 1; advances++) {
            uint8_t *from = misaligned(base, s.bytes, by), *to = misaligned(values, s.bytes, 3);
            const delta d = advances ? delta_advance(coders[i], s, from, to)
                                     : delta_encode(coders[i], s, from, to);
            if (d.kind != first.kind || d.len != first.len || from[-1] != GUARD ||
                memcmp(from, advances ? values : base, s.bytes) != 0)
                cr_assert_fail("%s: %u bytes of width %u", kernels_available(i)->name, s.bytes,
                               s.width);
            if (d.kind == DELTA_SPARSE)
                check_sparse(coders[i], s, d);
            free(from - by);
            free(to - 3);
        }
    return (delta){first.kind, .len = first.len};
}

static void fill_alike(page_shape s)
{
    sample_fill(&seed, SAMPLE_BELL, GKV_DTYPE_U8, base, s.bytes);
    memcpy(values, base, s.bytes);
}

/* By differences of every size and both signs. */
static void change_one_in(uint64_t count, page_shape s)
{
    for (size_t i = 0; i < s.bytes / s.width; i++)
        if (sample_bits(&seed) % count == 0) {
            const uint64_t size = sample_bits(&seed) >> sample_bits(&seed) % 64;
            store(values, s.width, i, load(base, s.width, i) + (i % 2 ? size : -size));
        }
}

Test(delta, the_manuals_example_has_the_manuals_bytes)
{
    static const uint8_t expected[] = {8, 0, 0, 0, 2, 0, 255, 41, 8, 0, 0, 0, 2, 1, 0x90, 3};
    const page_shape s = {1024, 2};
    store(values, 2, 2, 1);
    store(values, 2, 3, 0xffff);
    store(values, 2, 300, 200);
    const delta d = delta_encode(coders[0], s, base, values);
    cr_assert(d.kind == DELTA_SPARSE && d.len == sizeof expected);
    cr_assert_arr_eq(d.data, expected, sizeof expected);
}

Test(delta, any_size_and_density_matches_the_twin)
{
    static const uint64_t sparsities[] = {1, 2, 7, 100, 3000};
    size_t kinds[3] = {0};
    for (uint32_t width = 1; width <= 8; width *= 2)
        for (uint32_t len = 0; len * width < 20000; len += 1 + len / 16)
            for (size_t i = 0; i < COUNT_OF(sparsities); i++) {
                const page_shape s = {len * width, width};
                fill_alike(s);
                change_one_in(sparsities[i], s);
                kinds[check(s).kind]++;
            }
    cr_assert(kinds[DELTA_NONE] > 100 && kinds[DELTA_SPARSE] > 100 && kinds[DELTA_DENSE] > 100);
}

Test(delta, every_single_bit_is_seen)
{
    for (uint32_t width = 1; width <= 8; width *= 2) {
        const page_shape s = {512 + 40, width}; /* whole blocks of vectors, and a rest */
        fill_alike(s);
        for (size_t bit = 0; bit < 8 * (size_t)s.bytes; bit++) {
            values[bit / 8] ^= 1 << bit % 8;
            cr_assert_eq(check(s).kind, DELTA_SPARSE);
            values[bit / 8] = base[bit / 8];
        }
    }
}

Test(delta, nans_zeros_and_infinities_keep_their_bits)
{
    enum { LEN = 4099 };
    for (gkv_dtype dtype = GKV_DTYPE_F32; dtype <= GKV_DTYPE_BF16; dtype++) {
        const page_shape s = {LEN * dtype_size(dtype), dtype_size(dtype)};
        sample_fill(&seed, SAMPLE_HOSTILE, dtype, base, LEN);
        memcpy(values, base, s.bytes);
        cr_assert_eq(check(s).kind, DELTA_NONE); /* though a NaN equals nothing */
        sample_fill(&seed, SAMPLE_HOSTILE, dtype, values, LEN / 8);
        for (size_t i = LEN / 8; i < LEN; i += 9)
            values[(i + 1) * s.width - 1] ^= 0x80;
        cr_assert_eq(check(s).kind, DELTA_SPARSE);
    }
}

Test(delta, gaps_may_be_as_long_as_the_page)
{
    static const size_t gaps[] = {0, 254, 255, 256, 509, 510, 511, 255 * 200};
    for (uint32_t width = 1; width <= 8; width *= 2) {
        const page_shape s = {DELTA_MAX_BYTES, width};
        fill_alike(s);
        values[s.bytes - 1]++;
        const delta last_only = check(s);
        cr_assert(last_only.kind == DELTA_SPARSE && last_only.len < 50);
        for (size_t i = 0, index = 0; i < COUNT_OF(gaps); index += gaps[i++] + 1)
            values[(index + gaps[i]) * width]--;
        cr_assert_eq(check(s).kind, DELTA_SPARSE);
    }
}

Test(delta, the_longest_streams_fit)
{
    for (uint32_t width = 1; width <= 8; width *= 2) {
        const page_shape s = {DELTA_MAX_BYTES, width};
        fill_alike(s);
        for (size_t i = 0; i < s.bytes / width; i++)
            values[(i + 1) * width - 1] ^= i % 3 ? 0x80 : 0; /* the largest difference */
        cr_assert_eq(check(s).kind, DELTA_SPARSE);
    }
}

Test(delta, noise_goes_dense)
{
    for (uint32_t width = 1; width <= 8; width *= 2) {
        const page_shape s = {65536, width};
        fill_alike(s);
        sample_fill(&seed, SAMPLE_BELL, GKV_DTYPE_U8, values, s.bytes);
        cr_assert_eq(check(s).kind, DELTA_DENSE);
    }
}

/* Masters move by about the rate, as under Adam, and some bf16 weights tip over. */
static size_t take_step(float rate, size_t len)
{
    static float masters[DELTA_MAX_BYTES / 2], updates[DELTA_MAX_BYTES / 2];
    sample_fill(&seed, SAMPLE_BELL, GKV_DTYPE_F32, masters, len);
    sample_fill(&seed, SAMPLE_BELL, GKV_DTYPE_F32, updates, len);
    size_t changed = 0;
    for (size_t i = 0; i < len; i++) {
        dtype_store(GKV_DTYPE_BF16, base, i, 0.2 * masters[i]);
        dtype_store(GKV_DTYPE_BF16, values, i, 0.2 * masters[i] + rate * updates[i]);
        changed += load(base, 2, i) != load(values, 2, i);
    }
    return changed;
}

Test(delta, an_optimizers_step_costs_a_byte_and_a_half_for_a_changed_value)
{
    enum { LEN = DELTA_MAX_BYTES / 2 };
    static const struct {
        float rate;
        double least_share, most_share;
    } steps[] = {{1.1e-6F, 0.004, 0.006}, {2.3e-6F, 0.008, 0.012}, {5.4e-6F, 0.018, 0.022}};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        const double changed = (double)take_step(steps[i].rate, LEN), share = changed / LEN;
        const double cost = (double)check((page_shape){DELTA_MAX_BYTES, 2}).len / changed;
        cr_expect(share > steps[i].least_share && share < steps[i].most_share && cost <= 1.55,
                  "%.3f bytes each for %.2f%% of the values", cost, 100 * share);
    }
}

/* Of two stored streams, to a page of 300 elements. */
static bool applies(uint32_t width, const char *gaps, size_t gap_bytes, const char *differences,
                    size_t difference_bytes)
{
    writer w = {0};
    put_u32(&w, 2 * (uint32_t)gap_bytes);
    put_bytes(&w, gaps, gap_bytes);
    put_u32(&w, 2 * (uint32_t)difference_bytes);
    put_bytes(&w, differences, difference_bytes);
    const bool applied =
        delta_apply(coders[0], (page_shape){300 * width, width}, base, w.data, w.len);
    writer_fini(&w);
    return applied;
}

#define APPLIES(width, gaps, differences)                                                          \
    applies(width, gaps, sizeof(gaps) - 1, differences, sizeof(differences) - 1)

Test(delta, streams_that_break_a_rule_are_refused)
{
    cr_assert(APPLIES(2, "\xff\x2c", "\x01"));
    cr_assert_not(APPLIES(2, "\xff\x2d", "\x01"), "past the end");
    cr_assert_not(APPLIES(2, "\xff\x2c\x00", "\x01\x01"), "past the end");
    cr_assert_not(APPLIES(2, "\x00\x00", "\x01"), "too few differences");
    cr_assert_not(APPLIES(2, "\x00", "\x01\x01"), "too many");
    cr_assert_not(APPLIES(2, "\x00", "\x81"), "cut short");
    cr_assert_not(APPLIES(2, "\x00", "\x00"), "no change");
    cr_assert_not(APPLIES(2, "\x00", "\x81\x00"), "padded");

    cr_assert(APPLIES(1, "\x00", "\xff\x01"));
    cr_assert_not(APPLIES(1, "\x00", "\x80\x02"));
    cr_assert(APPLIES(2, "\x00", "\xff\xff\x03"));
    cr_assert_not(APPLIES(2, "\x00", "\x80\x80\x04"));
    cr_assert(APPLIES(4, "\x00", "\xff\xff\xff\xff\x0f"));
    cr_assert_not(APPLIES(4, "\x00", "\x80\x80\x80\x80\x10"));
    cr_assert(APPLIES(8, "\x00", "\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"));
    cr_assert_not(APPLIES(8, "\x00", "\x81\x80\x80\x80\x80\x80\x80\x80\x80\x02"));
    cr_assert_not(APPLIES(8, "\x00", "\x81\x80\x80\x80\x80\x80\x80\x80\x80\x81\x01"));
}

Test(delta, cut_short_extended_or_damaged_input_stays_within_the_page)
{
    const page_shape s = {16384, 2};
    take_step(2e-5F, s.bytes / 2);
    const delta d = delta_encode(coders[0], s, base, values);
    cr_assert_eq(d.kind, DELTA_SPARSE);
    uint8_t *sent = misaligned(d.data, d.len + 1, 0);
    reader in = {sent, d.len};
    get_bytes(&in, get_u32(&in) / 2);
    cr_assert(get_u32(&in) % 2, "the differences are compressed");

    for (size_t len = 0; len <= d.len + 1; len++)
        cr_assert_eq(delta_apply(coders[0], s, base, sent, len), len == d.len, "%zu bytes", len);
    cr_assert_not(delta_apply(coders[0], (page_shape){64, 2}, base, sent, d.len));
    base[s.bytes] = GUARD;
    for (size_t bit = 0; bit < 8 * d.len; bit++) {
        sent[bit / 8] ^= 1 << bit % 8;
        delta_apply(coders[0], s, base, sent, d.len);
        sent[bit / 8] ^= 1 << bit % 8;
    }
    cr_assert_eq(base[s.bytes], GUARD);
    free(sent);
}
