/* Text, and the faults and log lines that are made of it. */
#include "base/fault.h"
#include "base/log.h"
#include "base/text.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <float.h>
#include <stdlib.h>
#include <string.h>

TestSuite(text, .timeout = 30);

Test(text, only_well_formed_utf8_is_accepted)
{
    static const char *const good[] = {
        "", "plain", "\xc2\x80", "\xe2\x82\xac", "\xed\x9f\xbf", "\xf4\x8f\xbf\xbf"};
    static const char *const bad[] = {
        "\x80",             /* a lone continuation */
        "\xc0\xaf",         /* overlong */
        "\xe0\x9f\xbf",     /* overlong */
        "\xe2\x82",         /* cut short */
        "\xed\xa0\x80",     /* a surrogate */
        "\xf4\x90\x80\x80", /* past the last code point */
        "\xff",
    };
    for (size_t i = 0; i < COUNT_OF(good); i++)
        cr_assert(text_is_utf8(good[i]), "good[%zu]", i);
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        cr_assert_not(text_is_utf8(bad[i]), "bad[%zu]", i);
}

Test(text, escaping_keeps_letters_and_disarms_controls)
{
    char out[64];
    text_escape(out, sizeof out, "é\n\x1b[2J\x7f\xc2\x9b\xff");
    cr_assert_str_eq(out, "é\\x0a\\x1b[2J\\x7f\\xc2\\x9b\\xff");
}

Test(text, escaping_cuts_at_a_whole_character)
{
    static const char *const by_room[] = {"", "a", "a", "a", "a€", "a€", "a€", "a€", "a€\\x09"};
    for (size_t i = 0; i < COUNT_OF(by_room); i++) {
        char *out = malloc(i + 1);
        text_escape(out, i + 1, "a€\t");
        cr_assert_str_eq(out, by_room[i]);
        free(out);
    }
}

Test(text, copies_and_appends_stop_at_the_end)
{
    char out[6];
    text_copy(out, sizeof out, "abcdefgh");
    cr_assert_str_eq(out, "abcde");
    text_copy(out, sizeof out, "ab");
    text_append(out, sizeof out, "%d", 123456);
    text_append(out, sizeof out, "more");
    cr_assert_str_eq(out, "ab123");
}

Test(text, reals_are_short_and_read_back_exactly)
{
    cr_assert(strcmp(text_real(0.1).text, "0.1") == 0);
    cr_assert(strcmp(text_real(0.1 + 0.2).text, "0.30000000000000004") == 0);
    const double values[] = {1.0 / 3, -DBL_MAX, -DBL_MIN, DBL_TRUE_MIN, 1e23};
    for (size_t i = 0; i < COUNT_OF(values); i++)
        cr_assert_eq(text_to_real(text_real(values[i]).text, NULL), values[i]);
}

Test(text, sizes_and_durations_take_a_fitting_unit)
{
    const struct {
        short_text got;
        const char *expected;
    } cases[] = {
        {text_size(0), "0 B"},
        {text_size(1023), "1023 B"},
        {text_size(1024), "1 KiB"},
        {text_size(3 * MIB / 2), "1.5 MiB"},
        {text_size(UINT64_MAX), "16 EiB"},
        {text_duration(1500), "1.5 ms"},
        {text_duration(250000), "250 ms"},
        {text_duration(1500000), "1.5 s"},
        {text_duration(60400000), "60 s"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        cr_expect_str_eq(cases[i].got.text, cases[i].expected);
}

Test(text, distance_counts_a_swap_as_one_edit)
{
    cr_assert_eq(text_distance("kitten", "sitting"), 3);
    cr_assert_eq(text_distance("tiemout", "timeout"), 1);
    cr_assert_eq(text_distance("", "abc"), 3);
    cr_assert_eq(text_distance("same", "same"), 0);
}

Test(text, a_fault_gathers_context_and_stays_one_line)
{
    fault err;
    cr_assert_eq(fault_set(&err, GKV_E_INVALID, "key '%s'", "a\nb"), GKV_E_INVALID);
    cr_assert_eq(fault_prefix(&err, "rank %d", 3), GKV_E_INVALID);
    cr_assert_str_eq(err.message, "rank 3: key 'a\\x0ab'");

    errno = ENOENT;
    cr_assert_eq(fault_errno(&err, "cannot open %s", "x"), GKV_E_SYSTEM);
    cr_assert_str_eq(err.message, "cannot open x: No such file or directory");
}

Test(text, a_fault_that_is_too_long_is_still_utf8)
{
    char name[3 * FAULT_MESSAGE_BYTES + 1] = "";
    for (int i = 0; i < FAULT_MESSAGE_BYTES; i++)
        text_append(name, sizeof name, "€");
    fault err;
    fault_format(&err, GKV_E_INVALID, "x%s", name);
    cr_assert(text_is_utf8(err.message));
    cr_assert_gt(strlen(err.message), GKV_MAX_KEY_BYTES);
}

static void collect(void *lines, gkv_log_level level, const char *line)
{
    text_append(lines, 100, "%s %s;", log_level_name((int)level), line);
}

Test(text, the_log_drops_lesser_lines_and_escapes_the_rest)
{
    char lines[100] = "";
    logger log = {.level = GKV_LOG_WARN, .write = collect, .arg = lines};
    log_error(&log, "one");
    log_warn(&log, "%s", "t\rwo");
    log_info(&log, "three");
    log.level = 0;
    log_error(&log, "four");
    cr_assert_str_eq(lines, "error one;warn t\\x0dwo;");
}
