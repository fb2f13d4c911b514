#include "net/address.h"

#include <criterion/criterion.h>

TestSuite(address, .timeout = 20);

Test(address, parses_and_formats)
{
    static const struct {
        const char *text, *formatted;
        bool loopback;
    } cases[] = {
        {"node7", "node7:7411", false},
        {"localhost:0", "localhost:0", true},
        {"127.9.0.1:80", "127.9.0.1:80", true},
        {"0.0.0.0:65535", "0.0.0.0:65535", false},
        {"[::1]:9", "[::1]:9", true},
        {"[::]", "[::]:7411", false},
        {"::1", "[::1]:7411", true},
        {"[fe80::1%eth0]:1", "[fe80::1%eth0]:1", false},
        {"127.invalid", "127.invalid:7411", false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        address a;
        fault err;
        cr_assert_eq(address_parse(&a, cases[i].text, &err), GKV_OK, "%s", err.message);
        address_text formatted = address_format(&a);
        cr_assert_str_eq(formatted.text, cases[i].formatted);
        cr_assert_eq(address_is_loopback(&a), cases[i].loopback, "%s", cases[i].text);
    }
}

Test(address, refuses_what_is_not_one)
{
    char too_long[400] = "";
    memset(too_long, 'a', sizeof too_long - 1);
    const char *const texts[] = {"",     ":80",  "a:",     "a:65536", "a:-1",    "a:8x",  "a b",
                                 "[::1", "[]:1", "[::1]9", "a:1:2",   "tcp://a", too_long};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        address a;
        fault err;
        cr_assert_eq(address_parse(&a, texts[i], &err), GKV_E_INVALID, "%s", texts[i]);
    }
}
