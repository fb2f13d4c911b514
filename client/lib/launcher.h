/* What the program that started this process says of its place in the run. */
#pragma once

#include "base/fault.h"

/* One command that starts the ranks, and starts them again when they fail. */
typedef struct launch {
    uint64_t id; /* 0 if unknown; ranks on different hosts may differ */
    int64_t restarts;
} launch;

typedef struct launcher {
    const char *name;   /* "torchrun", "mpirun", ...; NULL if there is none */
    int64_t rank;       /* -1 if it does not say */
    int64_t size;       /* -1 if it does not say */
    char run_id[128];   /* the same in all ranks of one launch and no other; "" if unknown */
    char root[300];     /* host:port at which rank 0 can host a rendezvous; "" if unknown */
    bool several_hosts; /* it says that not all ranks are on this one */
    bool in_script;     /* the rank and size are a batch script's, which has started no ranks */
    launch launch;
} launcher;

/* Reads the environment. Fails, naming the variable, if one is set to nonsense. A `run_id` that is
 * not NULL beats the launcher's own. */
gkv_status launcher_detect(launcher *out, const char *run_id, fault *err);
