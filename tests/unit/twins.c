#include "tests/twins/twins.h"

#include <criterion/criterion.h>

TestSuite(twins, .timeout = 60);

static void check_every_set(bool (*check)(twins *))
{
    if (!kernels_available(1))
        cr_skip_test("this CPU has only the scalar set");
    for (size_t i = 1; kernels_available(i); i++) {
        twins t = {.k = kernels_available(i)};
        cr_assert(check(&t), "%s", t.failure);
    }
}

Test(twins, reduce_matches_scalar)
{
    check_every_set(twins_reduce);
}

Test(twins, divide_convert_and_within_match_scalar)
{
    check_every_set(twins_divide_convert_within);
}

Test(twins, optimizers_match_scalar)
{
    check_every_set(twins_optimizers);
}

Test(twins, codecs_match_scalar)
{
    check_every_set(twins_codecs);
}
