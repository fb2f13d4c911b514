/* Assertions that also work in a forked rank and on any thread, where Criterion's do not. */
#pragma once

#include "base/clock.h"
#include "base/util.h"
#include "gradkv.h"

#if defined(__has_feature)
#define HAS_FEATURE(name) __has_feature(name)
#else
#define HAS_FEATURE(name) 0
#endif

#if defined(__SANITIZE_ADDRESS__) || HAS_FEATURE(address_sanitizer)
#define UNDER_ASAN 1
#else
#define UNDER_ASAN 0
#endif

_Noreturn void check_fail(const char *file, int line, const char *format, ...) PRINTF_LIKE(3, 4);
void check_contains(const char *file, int line, const char *text, const char *part);

#define FAIL(...) check_fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))
#define CHECK_THAT(condition, ...) ((condition) ? (void)0 : FAIL(__VA_ARGS__))
#define CHECK_CONTAINS(text, part) check_contains(__FILE__, __LINE__, text, part)

/* For calls of the library. A failure shows gkv_error(). */
#define CHECK_OK(call) CHECK_STATUS(call, GKV_OK)
#define CHECK_STATUS(call, expected)                                                               \
    do {                                                                                           \
        gkv_status check_got = (call);                                                             \
        CHECK_THAT(check_got == (expected), "%s gave %s, not %s: %s", #call,                       \
                   gkv_status_name(check_got), gkv_status_name(expected), gkv_error());            \
    } while (0)

/* Long enough for a sanitized build on a crowded machine. */
#define PATIENCE_S 40

/* Polls until `condition` holds, and fails the test if it does not within PATIENCE_S. */
#define AWAIT(condition)                                                                           \
    for (uint64_t await_start_us = clock_now_us(); !(condition);)                                  \
    await_pause(__FILE__, __LINE__, #condition, await_start_us)

void await_pause(const char *file, int line, const char *condition, uint64_t start_us);
