/* Logging through a replaceable callback. Lines are escaped as faults are. */
#pragma once

#include "base/util.h"
#include "gradkv.h"

typedef struct logger {
    int level; /* a gkv_log_level, or 0 for silence */
    void (*write)(void *arg, gkv_log_level level, const char *line); /* NULL: standard error */
    void *arg;
    const char *program; /* starts each line on standard error */
} logger;

/* "off", "error", "warn", "info", "debug", then NULL: the choices of a `log` option. */
const char *log_level_name(int level);

void log_write(const logger *log, gkv_log_level level, const char *format, ...) PRINTF_LIKE(3, 4);

#define log_error(log, ...) log_write(log, GKV_LOG_ERROR, __VA_ARGS__)
#define log_warn(log, ...) log_write(log, GKV_LOG_WARN, __VA_ARGS__)
#define log_info(log, ...) log_write(log, GKV_LOG_INFO, __VA_ARGS__)
#define log_debug(log, ...) log_write(log, GKV_LOG_DEBUG, __VA_ARGS__)
