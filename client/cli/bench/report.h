/* A benchmark's results: a table whose rows appear as they come, or one JSON array at the end. */
#pragma once

#include "base/fault.h"

#include <jansson.h>

typedef struct report {
    bool silent; /* on every rank but the first */
    bool json;
    json_t *context; /* members that all rows have */
    json_t *rows;
    uint64_t wrong;
} report;

typedef struct report_row {
    const char *name;
    uint64_t tensors, bytes;
    double *times_us; /* gets sorted */
    size_t steps;
    double bus_factor;
    double sent_bytes, received_bytes; /* by one rank in one step */
    uint64_t wrong;
    const char *kernel, *backend; /* the halves of a kernel's name; otherwise NULL */
    uint64_t table_rows;          /* that all ranks ask for in one step; otherwise 0 */
} report_row;

/* Takes over `context`, which is NULL if there was no memory for it. */
gkv_status report_begin(report *r, json_t *context, fault *err);
gkv_status report_add(report *r, const report_row *row, fault *err);
void report_end(const report *r);
void report_fini(report *r);

/* Interpolates between the two nearest of `count` sorted values, as NumPy does. */
double percentile(const double *sorted, size_t count, double percent);
