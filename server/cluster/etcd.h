/* A registry in etcd 3.4 or later, where a job's key is /gradkv/CLUSTER/JOB.
 *
 * A call gives each endpoint at most one turn of ETCD_TIMEOUT_US, beside the time that the system
 * takes to resolve its name. The process must ignore SIGPIPE. */
#pragma once

#include "server/cluster/registry.h"

#define ETCD_MAX_ENDPOINTS 9
#define ETCD_TIMEOUT_US 2000000
#define ETCD_MAX_CLUSTER_BYTES 255
#define ETCD_MAX_JOBS 4096 /* with more, a read fails */
#define ETCD_MAX_VALUE_BYTES (16 * KIB)

typedef struct etcd_config {
    const char *urls;    /* http://HOST:PORT or https://HOST:PORT, with commas between */
    const char *cluster; /* UTF-8 without a '/' */
    const char *ca, *cert,
        *key; /* paths; each may be NULL. Without `ca`, the system's are trusted */
} etcd_config;

/* Checks the settings and reads the files, but makes no request. A failure leaves `out` zeroed. */
gkv_status etcd_new(registry *out, const etcd_config *config, fault *err);
void etcd_free(registry *r); /* accepts a zeroed one */
