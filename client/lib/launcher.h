/* What the program that started this process says of its place in the run. */
#pragma once

#include "base/fault.h"

typedef struct launcher {
    const char *name; /* "torchrun", "mpirun", ...; NULL if there is none */
    int64_t rank;     /* -1 if it does not say */
    int64_t size;     /* -1 if it does not say */
    char run_id[128]; /* the same in all ranks of one launch and no other; "" if unknown */
    char root[300];   /* host:port at which rank 0 can host a rendezvous; "" if unknown */
} launcher;

/* Reads the environment. Fails, naming the variable, if one is set to nonsense. */
gkv_status launcher_detect(launcher *out, fault *err);
