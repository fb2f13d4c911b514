/* The library's options as it would get them. */
#pragma once

#include "base/text.h"
#include "client/cli/command.h"

const char *options_mode_name(int mode); /* NULL past the last */

/* "GRADKV_KEY_FILE" for "key_file". */
short_text options_variable(const char *name);

/* From the command line, else from the environment, else NULL. */
const char *options_find(const invocation *call, const char *name);
