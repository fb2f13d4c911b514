/* The page /healthz of a daemon whose lanes respond.
 *
 * It begins with "ok" whatever follows. Probes restart a daemon that is not, and a restart onto a
 * full disk would lose the only copy of its jobs. */
#pragma once

#include "server/monitor/reading.h"

#include <stdio.h>

/* Adds a line for each job whose last checkpoint failed here, or if `verbose` for every job, and
 * one for each thing that is wrong with its cluster. */
void health_write(const reading *r, bool verbose, FILE *out);
