#include "codec/lossless.h"

#include "tests/twins/sample.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#define BYTES 65536

static uint64_t seed = 1;
static uint8_t in[BYTES], packed[BYTES + 1], out[BYTES + 1];
static lossless *z;

static void start(void)
{
    z = lossless_new();
}

static void finish(void)
{
    lossless_free(z);
}

TestSuite(lossless, .init = start, .fini = finish, .timeout = 60);

static size_t round_trip(size_t bytes, size_t width)
{
    packed[bytes] = out[bytes] = 0xa5;
    size_t size = lossless_compress(z, in, bytes, width, packed);
    if (size > 0)
        cr_assert(size < bytes && lossless_expand(z, packed, size, out, bytes) == bytes &&
                      memcmp(in, out, bytes) == 0,
                  "%zu bytes of width %zu", bytes, width);
    cr_assert(packed[bytes] == 0xa5 && out[bytes] == 0xa5);
    return size;
}

static double shrinkage(sample_kind kind, gkv_dtype dtype)
{
    sample_fill(&seed, kind, dtype, in, BYTES / dtype_size(dtype));
    size_t size = round_trip(BYTES, dtype_size(dtype));
    return size ? (double)BYTES / (double)size : 0;
}

Test(lossless, exponents_and_repeats_shrink_but_noise_goes_as_it_is)
{
    cr_assert_gt(shrinkage(SAMPLE_BELL, GKV_DTYPE_F32), 1.17);
    cr_assert_gt(shrinkage(SAMPLE_BELL, GKV_DTYPE_BF16), 1.4);
    cr_assert_gt(shrinkage(SAMPLE_TIES, GKV_DTYPE_F64), 10);
    cr_assert_gt(shrinkage(SAMPLE_BELL, GKV_DTYPE_BOOL), 4);
    cr_assert_eq(shrinkage(SAMPLE_BELL, GKV_DTYPE_I32), 0);
}

Test(lossless, any_size_comes_back_at_any_width)
{
    for (sample_kind kind = SAMPLE_BELL; kind <= SAMPLE_TIES; kind++) {
        sample_fill(&seed, kind, GKV_DTYPE_F32, in, BYTES / 4);
        for (size_t width = 1; width <= 8; width *= 2)
            for (size_t bytes = 0; bytes < BYTES; bytes += 1 + bytes / 8)
                round_trip(bytes, width);
    }
    cr_assert_gt(round_trip(4099, 4), 0);
    cr_assert_eq(round_trip(4099, 3), 0);
}

Test(lossless, output_never_passes_its_capacity)
{
    size_t size = round_trip(BYTES, 4);
    cr_assert(size > 0 && size < 200);
    cr_assert_eq(lossless_expand(z, packed, size, out, BYTES - 1), 0);

    const uint32_t lie = 64; /* the planes expand to far more than this */
    memcpy(packed + 1, &lie, sizeof lie);
    cr_assert_eq(lossless_expand(z, packed, size, out, BYTES), 0);
}

Test(lossless, cut_short_extended_or_damaged_input_is_safe)
{
    const size_t bytes = 2003;
    sample_fill(&seed, SAMPLE_BELL, GKV_DTYPE_F32, in, bytes);
    const size_t size = round_trip(bytes, 4);
    cr_assert(size > 0 && size < bytes);
    for (size_t cut = 0; cut < size + 9; cut++)
        if (lossless_expand(z, packed, cut, out, bytes) != (cut == size ? bytes : 0))
            cr_assert_fail("%zu bytes of %zu", cut, size);

    uint8_t *exact = malloc(size);
    for (size_t bit = 0; exact && bit < 8 * size; bit++) {
        memcpy(exact, packed, size);
        exact[bit / 8] ^= 1 << bit % 8;
        if (lossless_expand(z, exact, size, out, bytes) > bytes || out[bytes] != 0xa5)
            cr_expect_fail("bit %zu", bit);
    }
    free(exact);
}
