/* The HTTP endpoint for /metrics and /healthz, on the main thread's loop. */
#pragma once

#include "net/address.h"

#include <stdio.h>

struct event_base;

typedef enum monitor_page {
    PAGE_METRICS,
    PAGE_HEALTH,
    PAGE_VERBOSE_HEALTH,
    PAGE_NONE
} monitor_page;

typedef struct monitor_config {
    address listen;
    bool is_public; /* may listen beyond loopback */

    /* A failure is answered by status 503 and its message. */
    gkv_status (*write)(void *arg, monitor_page page, FILE *out, fault *err);
    void *arg;
} monitor_config;

typedef struct monitor monitor;

/* What monitor_new() checks before it opens a socket. */
gkv_status monitor_check(const monitor_config *config, fault *err);

gkv_status monitor_new(monitor **out, struct event_base *base, const monitor_config *config,
                       fault *err);

/* Only once the loop has ended for good. */
void monitor_free(monitor *m);

address monitor_address(const monitor *m);
