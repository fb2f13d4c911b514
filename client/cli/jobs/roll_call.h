/* For the commands that are needed most when a server is down or frozen: connecting to those of the
 * servers that answer. Such a connection can list jobs and end runs, but cannot reach keys. */
#pragma once

#include "client/cli/command.h"

#include <stdio.h>

typedef struct roll_call {
    gkv *kv;
    size_t asked, absent;
    fault why; /* of the first that is absent */
} roll_call;

/* Asks all servers at once, and fails if none answers. The caller closes `out->kv`. */
gkv_status roll_call_connect(const invocation *call, roll_call *out, fault *err);

/* The same, with a notice if any is absent. The invocation owns the connection. */
gkv_status roll_call_observe(invocation *call, roll_call *out, fault *err);

/* Says who is absent. */
void roll_call_print(const roll_call *r, FILE *out, const char *prefix);
