/* Failures, and each thread's last one. */
#pragma once

#include "base/fault.h"

fault *thread_fault(void); /* what gkv_error() reads */

/* For a public call that is made on behalf of another. */
static inline gkv_status on_behalf(gkv_status status, fault *err)
{
    if (status != GKV_OK && err != thread_fault())
        *err = *thread_fault();
    return status;
}

/* Whether the peer did not answer, which may be over with the next try. */
static inline bool is_passing(gkv_status status)
{
    return status == GKV_E_LOST || status == GKV_E_TIMEOUT;
}
