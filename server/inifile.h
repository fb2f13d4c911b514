/* Reading an INI file, as people type them: with a byte-order mark, CRLF, indentation, quoted
 * values and comments after '#' or ';'. Sections mean nothing. */
#pragma once

#include "base/fault.h"

typedef gkv_status inifile_fn(void *arg, const char *name, const char *value, unsigned line,
                              fault *err);

/* Stops at the first failure, and puts the path and line before its message. */
gkv_status inifile_read(const char *path, inifile_fn *on_setting, void *arg, fault *err);
