/* tests/python/test_cli_files.py compares what slices choose with NumPy. */
#include "client/cli/values/slice.h"
#include "tests/support/support.h"

TestSuite(slice, .timeout = 10);

static const shape matrix = {2, {10, 100}};

Test(slice, extent_is_the_shortest_run_that_holds_it)
{
    static const struct {
        const char *text;
        uint64_t first, len;
    } cases[] = {
        {NULL, 0, 1000},         {"3", 300, 100},
        {"-1,-1", 999, 1},       {"[2:4, 5]", 205, 101},
        {"8:2:-3,:2", 500, 302}, {"...,99", 99, 901},
        {"5:5", 0, 0},           {"-99999999999999999999:1", 0, 100},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        slice s;
        fault err;
        uint64_t first, len;
        cr_assert_eq(slice_parse(&s, cases[i].text, &matrix, &err), GKV_OK, "%s", err.message);
        slice_extent(&s, &first, &len);
        cr_assert(first == cases[i].first && len == cases[i].len, "case %zu", i);
    }
}

Test(slice, nonsense_is_refused_with_the_reason)
{
    static const char *const cases[][2] = {
        {"10", "index 10 is outside dimension 0, of size 10"},
        {"0,-101", "index -101 is outside dimension 1"},
        {"::0", "cannot be 0"},
        {"1,2,3", "too many indexes"},
        {"0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0", "too many indexes"},
        {"0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0", "is not a slice"},
        {"", "is not a slice"},
        {"1,,2", "is not a slice"},
        {"1:2:3:4", "is not a slice"},
        {"[1", "is not a slice"},
        {"1.5", "is not a slice"},
        {"...,...", "is not a slice"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        slice s;
        fault err;
        cr_assert_eq(slice_parse(&s, cases[i][0], &matrix, &err), GKV_E_INVALID, "%s", cases[i][0]);
        CHECK_CONTAINS(err.message, cases[i][1]);
    }
}
