#include "base/log.h"
#include "base/option.h"
#include "tests/support/support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct settings {
    bool verbose;
    int64_t count;
    double rate;
    uint64_t max_bytes, timeout_us;
    int log;
    char *name;
    shape shape;
} settings;

static const option rows[] = {
    {"verbose", OPTION_BOOL, offsetof(settings, verbose), "false"},
    {"count", OPTION_INT, offsetof(settings, count), "3", .min = 1, .max = 10},
    {"rate", OPTION_REAL, offsetof(settings, rate), "0.5", .max = INFINITY},
    {"max_memory", OPTION_SIZE, offsetof(settings, max_bytes), "1K"},
    {"timeout", OPTION_TIME, offsetof(settings, timeout_us), "10s"},
    {"log", OPTION_CHOICE, offsetof(settings, log), "warn", .choice = log_level_name},
    {"name", OPTION_TEXT, offsetof(settings, name)},
    {"shape", OPTION_SHAPE, offsetof(settings, shape)},
};

static settings got;
static option_set set = {rows, COUNT_OF(rows), &got};
static fault err;

static void set_defaults(void)
{
    cr_assert_eq(option_set_defaults(&set, &err), GKV_OK);
}

static void parse(const char *text)
{
    cr_assert_eq(option_parse(&set, 1, text, &err), GKV_OK, "%s: %s", text, err.message);
}

TestSuite(option, .init = set_defaults, .timeout = 30);

Test(option, defaults_hold_until_a_value_is_given)
{
    parse(NULL);
    cr_assert(got.count == 3 && got.rate == 0.5 && got.max_bytes == 1024 && !got.name);
    cr_assert_not(option_given(&set, "count"));

    parse("  verbose=ON\tcount=7\nrate=1e-3 max-memory=1.5G timeout=250ms log=debug shape=784x10 ");
    cr_assert(got.verbose && got.count == 7 && got.rate == 1e-3 && got.log == GKV_LOG_DEBUG);
    cr_assert(got.max_bytes == 3 * GIB / 2 && got.timeout_us == 250000);
    cr_assert(got.shape.ndim == 2 && got.shape.dims[0] == 784 && got.shape.dims[1] == 10);
    cr_assert(option_given(&set, "count") && !option_given(&set, "name"));
}

Test(option, m_is_minutes_in_a_time_and_mebibytes_in_a_size)
{
    parse("timeout=2m max_memory=2m");
    cr_assert(got.timeout_us == 120000000 && got.max_bytes == 2 * MIB);
    parse("timeout=0.3 max_memory=5");
    cr_assert(got.timeout_us == 300000 && got.max_bytes == 5);
}

Test(option, quotes_keep_spaces_and_escapes)
{
    parse("name='a \\ \"b\"' count=2");
    cr_assert_str_eq(got.name, "a \\ \"b\"");
    parse("name=\"it's \\\"x\\\" \\\\\"");
    cr_assert_str_eq(got.name, "it's \"x\" \\");
    parse("name=a=b");
    cr_assert_str_eq(got.name, "a=b");
    parse("name= count=4");
    cr_assert(!got.name && got.count == 4);
}

Test(option, a_mistake_is_named_with_its_remedy)
{
    static const char *const cases[][2] = {
        {"tiemout=1", "did you mean 'timeout'"},
        {"log=wran", "did you mean 'warn'"},
        {"verbose", "name=value"},
        {"verbose=maybe", "true or false"},
        {"name='open", "closing quote"},
        {"count=11", "from 1 to 10"},
        {"count=2.5", "whole number"},
        {"count=99999999999999999999", "whole number"},
        {"rate=-1", "at least 0"},
        {"rate=nan", "finite"},
        {"rate=0,5", "finite"},
        {"max_memory=-1", "a size"},
        {"max_memory=1e30G", "a size"},
        {"timeout=soon", "a time"},
        {"timeout=inf", "a time"},
        {"shape=3x", "784x10"},
        {"shape=3x-1", "784x10"},
        {"shape=1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1", "16 sizes"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cr_assert_eq(option_parse(&set, 1, cases[i][0], &err), GKV_E_INVALID, "%s", cases[i][0]);
        CHECK_CONTAINS(err.message, cases[i][1]);
    }
}

Test(option, an_explicit_value_beats_the_environment)
{
    setenv("APP_COUNT", "9", 1);
    setenv("APP_MAX_MEMORY", "2K", 1);
    setenv("APP_RATE", "", 1);
    parse("count=2");
    cr_assert_eq(option_read_environment(&set, "APP_", &err), GKV_OK);
    cr_assert(got.count == 2 && got.max_bytes == 2048 && got.rate == 0.5);

    setenv("APP_TIMEOUT", "soon", 1);
    cr_assert_eq(option_read_environment(&set, "APP_", &err), GKV_E_INVALID);
    CHECK_CONTAINS(err.message, "APP_TIMEOUT");
}

Test(option, formatted_values_parse_back_the_same)
{
    static const char *const values[] = {
        "true", "9", "0.30000000000000004", "4294967300", "0.001001s", "info", "text", "2x0x3"};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        char spelt[OPTION_VALUE_BYTES];
        cr_assert_eq(option_assign(&set, 1, rows[i].name, values[i], &err), GKV_OK);
        option_format(&rows[i], &got, spelt, sizeof spelt);
        cr_assert_str_eq(spelt, values[i]);
    }
    option_set_fini(&set);
    cr_assert_null(got.name);
}
