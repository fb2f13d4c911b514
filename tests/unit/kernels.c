/* The scalar kernels against formulas. twins.c holds the other sets to them. */
#include "math/kernels.h"

#include "base/util.h"
#include "tests/twins/sample.h"

#include <criterion/criterion.h>
#include <float.h>
#include <math.h>
#include <string.h>

TestSuite(kernels, .timeout = 60);

#define F32 GKV_DTYPE_F32
#define LEN 1500 /* several tiles of any type */

static uint64_t seed = 1;

Test(kernels, sets_run_from_scalar_to_best)
{
    cr_assert_eq(kernels_available(0), kernels_scalar());
    cr_assert_str_eq(kernels_scalar()->name, "scalar");
    size_t last = 0;
    while (kernels_available(last + 1))
        last++;
    cr_assert_eq(kernels_available(last), kernels_best());
    cr_assert_eq(kernels_best()->isa, (int)last);
}

Test(kernels, floats_are_weighted_and_summed_in_order)
{
    static double data[5][LEN], out[LEN];
    static const double weights[] = {0.1, 1, -3, 1, 7};
    for (gkv_dtype dtype = F32; dtype <= GKV_DTYPE_BF16; dtype++) {
        const gkv_dtype accumulator = dtypes[dtype].accumulator;
        reduce_input in[5];
        for (size_t count = 1; count <= COUNT_OF(in); count++) {
            sample_fill(&seed, SAMPLE_BELL, dtype, data[count - 1], LEN);
            in[count - 1] = (reduce_input){data[count - 1], dtype, weights[count - 1]};
            kernels_scalar()->reduce(REDUCE_MEAN, accumulator, out, in, count, LEN);
            for (size_t i = 0; i < LEN; i++) {
                float narrow = 0;
                double wide = 0;
                for (size_t j = 0; j < count; j++) {
                    narrow += (float)weights[j] * (float)dtype_load(dtype, data[j], i);
                    wide += weights[j] * dtype_load(dtype, data[j], i);
                }
                if (dtype_load(accumulator, out, i) != (accumulator == F32 ? narrow : wide))
                    cr_assert_fail("%zu inputs of %s, at %zu", count, dtypes[dtype].name, i);
            }
        }
    }
}

Test(kernels, one_input_of_weight_1_keeps_its_bits)
{
    const uint32_t in[] = {0x80000000, 1, 0x7f800001, 0xffc12345, 0xff800000};
    uint32_t out[COUNT_OF(in)];
    kernels_best()->reduce(REDUCE_SUM, F32, out, &(reduce_input){in, F32, 1}, 1, COUNT_OF(in));
    cr_assert_arr_eq(out, in, sizeof in);
}

/* Reduces three elements of a type, in place, with weights that must be ignored. */
static double reduce3(reduce_op op, gkv_dtype dtype, double a, double b, double c)
{
    uint64_t x, y, z;
    dtype_store(dtype, &x, 0, a);
    dtype_store(dtype, &y, 0, b);
    dtype_store(dtype, &z, 0, c);
    const reduce_input in[] = {{&x, dtype, -2}, {&y, dtype, 0}, {&z, dtype, 5}};
    kernels_scalar()->reduce(op, dtype, &x, in, 3, 1);
    return dtype_load(dtype, &x, 0);
}

Test(kernels, integers_wrap_and_bools_are_logical)
{
    cr_assert_eq(reduce3(REDUCE_SUM, GKV_DTYPE_I8, 100, 100, -1), -57);
    cr_assert_eq(reduce3(REDUCE_SUM, GKV_DTYPE_U8, 200, 100, 1), 45);
    cr_assert_eq(reduce3(REDUCE_SUM, GKV_DTYPE_I32, INT32_MAX, 1, 1), INT32_MIN + 1);
    cr_assert_eq(reduce3(REDUCE_SUM, GKV_DTYPE_I64, 0x1p62, 0x1p62, 0x1p62), -0x1p62);
    cr_assert_eq(reduce3(REDUCE_SUM, GKV_DTYPE_BOOL, 0, 0, 0), 0);
    cr_assert_eq(reduce3(REDUCE_MIN, GKV_DTYPE_BOOL, 1, 0, 1), 0);

    uint8_t flag = 1;
    const reduce_input twice[] = {{&flag, GKV_DTYPE_BOOL, 1}, {&flag, GKV_DTYPE_BOOL, 1}};
    kernels_scalar()->reduce(REDUCE_SUM, GKV_DTYPE_BOOL, &flag, twice, 2, 1);
    cr_assert_eq(flag, 1);
}

Test(kernels, min_and_max_respect_sign_and_keep_a_nan)
{
    const gkv_dtype types[] = {F32, GKV_DTYPE_F64, GKV_DTYPE_I8, GKV_DTYPE_I32, GKV_DTYPE_I64};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        cr_assert_eq(reduce3(REDUCE_MIN, types[i], 3, -5, 4), -5);
        cr_assert_eq(reduce3(REDUCE_MAX, types[i], 3, -5, 4), 4);
        for (reduce_op op = REDUCE_MIN; dtypes[types[i]].is_float && op <= REDUCE_MAX; op++) {
            cr_assert(isnan(reduce3(op, types[i], NAN, 1, 2)));
            cr_assert(isnan(reduce3(op, types[i], 1, NAN, INFINITY)));
        }
    }
    cr_assert_eq(reduce3(REDUCE_MAX, GKV_DTYPE_U8, 3, 200, 4), 200);
}

Test(kernels, divide_is_a_true_division)
{
    float narrow[] = {5, 1e-40f};
    double wide[] = {5, -1};
    kernels_scalar()->divide(F32, narrow, 3, 2);
    kernels_scalar()->divide(GKV_DTYPE_F64, wide, 3, 2);
    cr_assert(narrow[0] == 5.0f / 3 && narrow[1] == 1e-40f / 3);
    cr_assert(wide[0] == 5.0 / 3 && wide[1] == -1.0 / 3);
}

static uint16_t narrowed(const kernels *k, gkv_dtype dtype, float value)
{
    uint16_t half, stored;
    k->convert(dtype, &half, F32, &value, 1);
    dtype_store(dtype, &stored, 0, value);
    return half == stored ? half : (uint16_t)~stored;
}

/* IEEE 754's definition, for the bits of a positive number. */
static double value_of(unsigned bits, int fraction_bits)
{
    const int bias = (1 << (14 - fraction_bits)) - 1, exponent = (int)(bits >> fraction_bits);
    double fraction = ldexp(bits & ((1U << fraction_bits) - 1), -fraction_bits);
    return exponent ? ldexp(1 + fraction, exponent - bias) : ldexp(fraction, 1 - bias);
}

static void check_every_half(const kernels *k, gkv_dtype dtype, int fraction_bits)
{
    const uint16_t infinity = (uint16_t)(0x7fff >> fraction_bits << fraction_bits);
    for (uint16_t h = 0; h < infinity; h++) {
        const double exact = value_of(h, fraction_bits);
        const float tie = (float)((exact + value_of(h + 1U, fraction_bits)) / 2);
        float wide;
        k->convert(F32, &wide, dtype, &h, 1);
        if (wide != exact || narrowed(k, dtype, -wide) != (h | 0x8000) ||
            narrowed(k, dtype, nextafterf(tie, 0)) != h || narrowed(k, dtype, tie) != h + h % 2 ||
            narrowed(k, dtype, nextafterf(tie, INFINITY)) != h + 1)
            cr_assert_fail("%s: %s %#x", k->name, dtypes[dtype].name, h);
    }
    cr_assert_eq(dtypes[dtype].max_finite, value_of(infinity - 1U, fraction_bits));
    cr_assert_eq(narrowed(k, dtype, FLT_MAX), infinity);
    cr_assert_eq(narrowed(k, dtype, INFINITY), infinity);

    const uint32_t nans[] = {0x7f800001, 0x7fffffff};
    uint16_t halves[2];
    k->convert(dtype, halves, F32, nans, 2);
    cr_assert(isnan(dtype_load(dtype, halves, 0)) && isnan(dtype_load(dtype, halves, 1)));
}

Test(kernels, every_half_widens_exactly_and_rounds_to_nearest_even)
{
    for (size_t i = 0; kernels_available(i); i++) {
        check_every_half(kernels_available(i), GKV_DTYPE_F16, 10);
        check_every_half(kernels_available(i), GKV_DTYPE_BF16, 7);
    }
}

Test(kernels, within_finds_one_bad_element_anywhere)
{
    const double bad[] = {-2.5, NAN, INFINITY};
    for (size_t set = 0; kernels_available(set); set++) {
        const kernels *k = kernels_available(set);
        for (gkv_dtype dtype = F32; dtype <= GKV_DTYPE_BF16; dtype++) {
            for (size_t at = 0; at < 37; at++) {
                double data[37] = {0};
                dtype_store(dtype, data, at, -2);
                cr_assert(k->within(dtype, data, 2, 37) && !k->within(dtype, data, 2 - 1e-12, 37));
                dtype_store(dtype, data, at, bad[at % 3]);
                cr_assert(k->within(dtype, data, 2, at));
                cr_assert_not(k->within(dtype, data, at % 3 ? INFINITY : 2, 37));
            }
        }
    }
}
