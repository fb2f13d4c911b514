/* Telling systemd how the daemon is, by datagrams to $NOTIFY_SOCKET. */
#pragma once

#include "base/log.h"

/* Keeps its socket, so that it still works when clients have taken every descriptor. */
typedef struct notifier {
    int fd; /* -1 if no service manager listens */
    const logger *log;
    uint64_t watchdog_us; /* how soon it expects each "WATCHDOG=1"; 0 if it does not */
} notifier;

void notifier_init(notifier *n, const logger *log);
void notifier_fini(notifier *n);

/* Sends lines such as "READY=1". Never blocks. */
void notifier_send(const notifier *n, const char *state);
