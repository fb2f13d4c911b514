#include "math/summary.h"

#include <criterion/criterion.h>
#include <float.h>
#include <math.h>

TestSuite(summary, .timeout = 60);

Test(summary, pieces_add_up_to_the_whole)
{
    const float first[] = {NAN, -INFINITY}, second[] = {3, 4};
    const int8_t third[] = {12, 0};
    summary s = {0}, other = {0};
    summary_add(&s, GKV_DTYPE_F32, first, 2);
    summary_add(&s, GKV_DTYPE_F32, second, 2);
    cr_assert(s.min == 3 && s.max == 4);
    summary_add(&other, GKV_DTYPE_I8, third, 2);
    summary_merge(&s, &other);

    gkv_summary out;
    summary_finish(&s, &out);
    cr_assert(out.min == 0 && out.max == 12 && out.mean == 4.75 && out.norm == 13);
    cr_assert(out.zeros == 1 && out.nans == 1 && out.infinities == 1);
}

Test(summary, nothing_finite_has_no_mean)
{
    gkv_summary out;
    summary_finish(&(summary){.nans = 2}, &out);
    cr_assert(isnan(out.min) && isnan(out.max) && isnan(out.mean) && out.norm == 0);
}

Test(summary, outer_bins_take_what_is_beyond)
{
    const double data[] = {-5, 0, 0.99, 1, 7.5, 16, 99, NAN, INFINITY};
    const uint64_t want[GKV_HISTOGRAM_BINS] = {[0] = 3, [1] = 1, [7] = 1, [15] = 2};
    uint64_t bins[GKV_HISTOGRAM_BINS] = {0};
    summary_histogram(bins, 0, 16, GKV_DTYPE_F64, data, 9);
    cr_assert_arr_eq(bins, want, sizeof want);
}

Test(summary, histogram_copes_with_empty_and_huge_ranges)
{
    const double data[] = {0, DBL_MAX};
    uint64_t bins[GKV_HISTOGRAM_BINS] = {0};
    summary_histogram(bins, 0, 0, GKV_DTYPE_F64, data, 1);
    summary_histogram(bins, -DBL_MAX, DBL_MAX, GKV_DTYPE_F64, data, 2);
    cr_assert(bins[0] == 1 && bins[8] == 1 && bins[15] == 1);
}
