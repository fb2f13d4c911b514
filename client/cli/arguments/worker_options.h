/* The library's options as a worker would get them, for commands that start or are workers. */
#pragma once

#include "base/text.h"
#include "client/cli/command.h"

typedef enum worker_mode { WORKER_MODE_PS, WORKER_MODE_ALLREDUCE } worker_mode;

const char *worker_mode_name(int mode); /* NULL past the last */

/* "GRADKV_KEY_FILE" for "key_file". */
short_text worker_variable(const char *name);

/* From the command line, else from the environment, else NULL. */
const char *worker_option(const invocation *call, const char *name);
