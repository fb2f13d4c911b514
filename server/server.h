/* The daemon's main thread: it accepts clients for the lanes, and answers signals and monitors. */
#pragma once

#include "server/config.h"

/* Reads every file and applies every rule that server_run() would, but opens no port. */
gkv_status server_check(const settings *s, fault *err);

/* Serves until SIGTERM or SIGINT. */
gkv_status server_run(const settings *s, fault *err);
