/* The page /metrics, in Prometheus's text format. */
#pragma once

#include "server/monitor/reading.h"

#include <stdio.h>

/* Fails if samples are missing, since their series would pass for ended. */
gkv_status metrics_write(const reading *r, FILE *out, fault *err);
