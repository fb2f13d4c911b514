/* Real daemons on free loopback ports. */
#pragma once

#include "tests/support/process.h"

/* One that still runs when the test ends gets SIGTERM and must exit with 0, so that a crash or a
 * sanitizer's finding in it fails the test. Use process_stop() or process_kill() to end it sooner.
 */
typedef struct test_daemon {
    process *process;
    const char *address; /* HOST:PORT, as it printed */
    int port;
} test_daemon;

/* Starts gradkvd and waits until it listens. `flags` is NULL or such as ARGV("--threads", "2").
 * Unless they have --listen or --config, it listens on a free port of 127.0.0.1. */
test_daemon daemon_start(const char *const *flags);

/* These set the environment, so that gkv_open(), ranks and programs need no options. */
void use_daemon(test_daemon daemon);
void use_addresses(const char *servers); /* with commas between */
test_daemon *use_servers(int count);     /* starts that many of two lanes; 0 means allreduce mode */
