/* Calls of etcd's JSON gateway, at whichever of its endpoints works. One thread at a time. */
#pragma once

#include "server/cluster/etcd.h"

#include <jansson.h>

typedef struct etcd_gateway etcd_gateway;

typedef struct etcd_method {
    const char *path;
    bool repeatable; /* otherwise a request that may have been sent is not sent again */
    size_t max_reply_bytes;
} etcd_method;

gkv_status etcd_gateway_new(etcd_gateway **out, const etcd_config *config, fault *err);
void etcd_gateway_free(etcd_gateway *g);

/* Takes `request`, of which NULL means that memory ran out, and gives the caller `*answer`, which
 * has etcd's header. A failure names each endpoint tried, and is never GKV_E_BUSY. */
gkv_status etcd_gateway_call(etcd_gateway *g, const etcd_method *method, json_t *request,
                             json_t **answer, fault *err);
