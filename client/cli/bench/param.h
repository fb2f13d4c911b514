/* Reading a trace of PARAM, Meta's benchmark suite: a JSON array of one rank's collectives. */
#pragma once

#include "base/fault.h"

#define PARAM_MAX_IN_FLIGHT 4096
#define PARAM_MAX_LEN ((uint64_t)1 << 36)

typedef enum param_kind {
    PARAM_ALLREDUCE,
    PARAM_BROADCAST,
    PARAM_ALLGATHER,
    PARAM_GATHER,
    PARAM_BARRIER,
    PARAM_WAIT,
} param_kind;

const char *param_kind_name(param_kind kind); /* "all_reduce", ... */

typedef struct param_op {
    param_kind kind;
    gkv_dtype dtype;
    uint64_t len;
    int root;
    bool overlaps; /* a later wait names it */
    size_t target; /* of a wait: the index of the operation that it waits for */
} param_op;

typedef struct param_trace {
    param_op *ops;
    size_t count;
    size_t unsupported; /* collectives that gradkv lacks, which are left out */
    char first_unsupported[64];
} param_trace;

/* `path` is a file that serves every rank, or a directory with a rankN.json or N.json for each.
 * Needs param_trace_fini() either way. */
gkv_status param_trace_read(param_trace *trace, const char *path, int rank, int size, fault *err);
void param_trace_fini(param_trace *trace);
