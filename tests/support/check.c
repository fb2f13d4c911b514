#include "tests/support/check.h"

#include "tests/support/process.h"

#include <criterion/criterion.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void check_fail(const char *file, int line, const char *format, ...)
{
    char message[8192];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    if (process_in_test_body())
        cr_assert_fail("%s:%d: %s", file, line, message);
    fprintf(stderr, "%s:%d: %s\n", file, line, message);
    abort();
}

void check_contains(const char *file, int line, const char *text, const char *part)
{
    if (!text || !strstr(text, part))
        check_fail(file, line, "expected \"%s\" in: %s", part, text ? text : "(null)");
}

void await_pause(const char *file, int line, const char *condition, uint64_t start_us)
{
    uint64_t waited_us = clock_now_us() - start_us;
    if (waited_us > PATIENCE_S * UINT64_C(1000000))
        check_fail(file, line, "waited %d s for %s", PATIENCE_S, condition);
    usleep((useconds_t)min_u64(500 + waited_us / 10, 20000));
}
