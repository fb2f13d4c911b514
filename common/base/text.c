#include "base/text.h"

#include <inttypes.h>
#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Returns the length of the character at `at`, or 0 if it is not valid UTF-8. */
static size_t decode(const unsigned char *at, uint32_t *code)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    if (at[0] < 0x80) {
        *code = at[0];
        return 1;
    }
    if (at[0] < 0xc0 || at[0] >= 0xf8)
        return 0;
    size_t len = at[0] >= 0xf0 ? 4 : at[0] >= 0xe0 ? 3 : 2;
    *code = at[0] & (0x7fU >> len);
    for (size_t i = 1; i < len; i++) {
        if ((at[i] & 0xc0) != 0x80)
            return 0;
        *code = *code << 6 | (at[i] & 0x3fU);
    }
    bool surrogate = *code >= 0xd800 && *code < 0xe000;
    return *code < smallest[len] || *code > 0x10ffff || surrogate ? 0 : len;
}

bool text_is_utf8(const char *text)
{
    uint32_t code;
    for (size_t len; *text; text += len) {
        len = (unsigned char)*text < 0x80 ? 1 : decode((const unsigned char *)text, &code);
        if (len == 0)
            return false;
    }
    return true;
}

void text_escape(char *out, size_t out_bytes, const char *text)
{
    size_t used = 0;
    while (*text) {
        uint32_t code = 0;
        size_t len = decode((const unsigned char *)text, &code);
        bool plain = len > 0 && code >= 0x20 && !(code >= 0x7f && code < 0xa0);
        if (used + (plain ? len : 4) >= out_bytes)
            break;
        if (plain) {
            memcpy(out + used, text, len);
            used += len;
            text += len;
        } else {
            used += (size_t)snprintf(out + used, 5, "\\x%02x", (unsigned char)*text++);
        }
    }
    out[used] = '\0';
}

void text_copy(char *out, size_t out_bytes, const char *text)
{
    size_t len = strnlen(text, out_bytes - 1);
    memcpy(out, text, len);
    out[len] = '\0';
}

void text_append(char *out, size_t out_bytes, const char *format, ...)
{
    size_t used = strlen(out);
    va_list args;
    va_start(args, format);
    vsnprintf(out + used, out_bytes - used, format, args);
    va_end(args);
}

/* glibc hands out its built-in C locale here, so this neither allocates nor fails. */
static locale_t c_locale(void)
{
    return newlocale(LC_ALL_MASK, "C", (locale_t)0);
}

double text_to_real(const char *text, char **end)
{
    locale_t c = c_locale();
    double value = strtod_l(text, end, c);
    freelocale(c);
    return value;
}

short_text text_real(double value)
{
    short_text out;
    locale_t c = c_locale();
    locale_t previous = uselocale(c);
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(out.text, sizeof out.text, "%.*g", digits, value);
        if (strtod(out.text, NULL) == value)
            break;
    }
    uselocale(previous);
    freelocale(c);
    return out;
}

static short_text in_tenths(uint64_t tenths, const char *unit)
{
    short_text out;
    if (tenths % 10 == 0 || tenths >= 1000)
        snprintf(out.text, sizeof out.text, "%" PRIu64 " %s", (tenths + 5) / 10, unit);
    else
        snprintf(out.text, sizeof out.text, "%u.%u %s", (unsigned)tenths / 10,
                 (unsigned)tenths % 10, unit);
    return out;
}

short_text text_size(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    return in_tenths((uint64_t)(value * 20 + 1) / 2, units[unit]);
}

short_text text_duration(uint64_t us)
{
    if (us < 1000000)
        return in_tenths((us + 50) / 100, "ms");
    return in_tenths(us < 10000000 ? us / 100000 : us / 1000000 * 10, "s");
}

size_t text_distance(const char *a, const char *b)
{
    enum { LONGEST = 40 };
    size_t rows = strnlen(a, LONGEST), columns = strnlen(b, LONGEST);
    uint64_t d[LONGEST + 1][LONGEST + 1];
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            if (i == 0 || j == 0) {
                d[i][j] = i + j;
                continue;
            }
            d[i][j] = min_u64(min_u64(d[i - 1][j], d[i][j - 1]) + 1,
                              d[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                d[i][j] = min_u64(d[i][j], d[i - 2][j - 2] + 1);
        }
    }
    return d[rows][columns];
}
