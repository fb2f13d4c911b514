/* The command that `follow` runs after each version. */
#pragma once

#include "client/cli/publish/mirror.h"

/* Runs it in a shell, for as long as it takes. Fails unless it exits with 0. */
gkv_status hook_run(const char *shell_command, const char *publication, const gkv_fetched *version,
                    const mirror *m, fault *err);
