/* For the benchmark's programs that use the library. */
#pragma once

#include "gradkv.h"
#include "tests/bench/trial.h"

static inline void check(gkv_status status)
{
    if (status != GKV_OK)
        die("%s", gkv_error());
}
