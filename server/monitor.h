/* The HTTP endpoint for /metrics and /healthz, on the main thread's loop. */
#pragma once

#include "net/address.h"

#include <stdio.h>

struct event_base;

/* Writes a page. A failure is answered by status 503 and its message. */
typedef gkv_status monitor_page(void *arg, FILE *out, fault *err);

typedef struct monitor_config {
    address listen;
    bool is_public; /* may listen beyond loopback */
    monitor_page *metrics, *health, *verbose_health;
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
