#include "base/fault.h"

#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

PRINTF_LIKE(3, 0)
static void compose(fault *err, const char *suffix, const char *format, va_list args)
{
    char raw[FAULT_MESSAGE_BYTES];
    vsnprintf(raw, sizeof raw, format, args);
    if (suffix)
        text_append(raw, sizeof raw, ": %s", suffix);
    text_escape(err->message, sizeof err->message, raw);
}

void fault_format(fault *err, gkv_status status, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    compose(err, NULL, format, args);
    va_end(args);
    err->status = status;
}

void fault_format_errno(fault *err, const char *format, ...)
{
    char text[128];
    const char *reason = strerror_r(errno, text, sizeof text);
    va_list args;
    va_start(args, format);
    compose(err, reason, format, args);
    va_end(args);
    err->status = GKV_E_SYSTEM;
}

gkv_status fault_prefix(fault *err, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    compose(err, err->message, format, args);
    va_end(args);
    return err->status;
}
