#include "base/log.h"

#include "base/fault.h"
#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>

const char *log_level_name(int level)
{
    static const char *const names[] = {"off", "error", "warn", "info", "debug"};
    return NAME_AT(names, level);
}

void log_write(const logger *log, gkv_log_level level, const char *format, ...)
{
    if ((int)level > log->level)
        return;
    char raw[FAULT_MESSAGE_BYTES + 512], line[sizeof raw];
    va_list args;
    va_start(args, format);
    vsnprintf(raw, sizeof raw, format, args);
    va_end(args);
    text_escape(line, sizeof line, raw);
    if (log->write)
        log->write(log->arg, level, line);
    else
        fprintf(stderr, "%s: %s: %s\n", log->program, log_level_name((int)level), line);
}
