/* The public calls that need no connection. */
#include "client/lib/errors.h"
#include "gradkv.h"
#include "math/dtype.h"

#include <inttypes.h>
#include <stdio.h>

static _Thread_local fault last_fault;

fault *thread_fault(void)
{
    return &last_fault;
}

const char *gkv_error(void)
{
    return last_fault.message;
}

const char *gkv_version(void)
{
    return GKV_VERSION;
}

const char *gkv_status_name(gkv_status status)
{
#define NAMED(constant) [constant] = #constant
    static const char *const names[] = {
        NAMED(GKV_OK),         NAMED(GKV_E_INVALID),     NAMED(GKV_E_NOT_FOUND),
        NAMED(GKV_E_EXISTS),   NAMED(GKV_E_MISMATCH),    NAMED(GKV_E_UNSUPPORTED),
        NAMED(GKV_E_DENIED),   NAMED(GKV_E_BUSY),        NAMED(GKV_E_MEMORY),
        NAMED(GKV_E_PENDING),  NAMED(GKV_E_TIMEOUT),     NAMED(GKV_E_LOST),
        NAMED(GKV_E_ABORTED),  NAMED(GKV_E_INTERRUPTED), NAMED(GKV_E_DATA),
        NAMED(GKV_E_PROTOCOL), NAMED(GKV_E_SYSTEM),
    };
    const char *name = NAME_AT(names, status);
    return name ? name : "GKV_E_UNKNOWN";
}

const char *gkv_dtype_name(gkv_dtype dtype)
{
    return dtype_valid((int)dtype) ? dtypes[dtype].name : NULL;
}

size_t gkv_dtype_size(gkv_dtype dtype)
{
    return dtype_valid((int)dtype) ? dtype_size(dtype) : 0;
}

const char *gkv_int_key(char text[24], int64_t number)
{
    snprintf(text, 24, "%" PRId64, number);
    return text;
}
