/* What this process may use of the machine, within its CPU affinity and its cgroups. */
#pragma once

#include <stdint.h>

typedef struct machine {
    uint64_t cores;
    uint64_t memory_bytes;
} machine;

/* `root` goes before /proc and /sys: "" for the real ones. */
machine machine_measure(const char *root);

/* Raises the soft limit on open files to the hard one. */
void machine_allow_descriptors(void);
