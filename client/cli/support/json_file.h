/* Reading JSON that people and other programs wrote. */
#pragma once

#include "base/fault.h"

#include <jansson.h>

/* Skips a byte order mark. An error names the file, and the line if there is one. */
gkv_status json_file_read(const char *path, json_t **out, fault *err);

/* Reads a member that is a whole number from 0 to `max`, or a string that spells one. */
gkv_status json_read_count(const json_t *object, const char *name, int64_t max, int64_t *out,
                           fault *err);
