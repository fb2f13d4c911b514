/* A status with its message. Functions that can fail fill the caller's fault and return the status:
 *
 *     return fault_set(err, GKV_E_INVALID, "rank %d is not below size %d", rank, size);
 *
 * Messages are safe to print: control characters and broken UTF-8 are escaped on the way in. */
#pragma once

#include "base/util.h"
#include "gradkv.h"

#define FAULT_MESSAGE_BYTES 1536 /* room for the longest key and what is wrong with it */

typedef struct fault {
    gkv_status status;
    char message[FAULT_MESSAGE_BYTES];
} fault;

/* A macro, so that the reader and the static analyzer can both see what it returns. The arguments
 * may include `err`'s own message. */
#define fault_set(err, code, ...) (fault_format(err, code, __VA_ARGS__), (gkv_status)(code))
#define fault_no_memory(err) fault_set(err, GKV_E_MEMORY, "out of memory")

/* GKV_E_SYSTEM, with ": " and the text of errno appended. */
#define fault_errno(err, ...) (fault_format_errno(err, __VA_ARGS__), GKV_E_SYSTEM)

/* Puts context and ": " before the message, and returns the status that was there. */
gkv_status fault_prefix(fault *err, const char *format, ...) PRINTF_LIKE(2, 3);

void fault_format(fault *err, gkv_status status, const char *format, ...) PRINTF_LIKE(3, 4);
void fault_format_errno(fault *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* Returns from the calling function if `call` fails. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        gkv_status try_status = (call);                                                            \
        if (try_status != GKV_OK)                                                                  \
            return try_status;                                                                     \
    } while (0)
