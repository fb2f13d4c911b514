/* The element types. */
#pragma once

#include "gradkv.h"

#define DTYPE_COUNT (GKV_DTYPE_BOOL + 1)

#define F16_MAX 65504.0
#define BF16_MAX 0x1.fep127

typedef struct dtype_info {
    const char *name;
    uint8_t size_bytes;
    bool is_float;
    gkv_dtype accumulator; /* f32 for f16 and bf16; otherwise the type itself */
    double max_finite;     /* of a float */
} dtype_info;

extern const dtype_info dtypes[DTYPE_COUNT]; /* row 0 is "none", of size 0 */

static inline bool dtype_valid(int dtype)
{
    return dtype > GKV_DTYPE_NONE && dtype < DTYPE_COUNT;
}

static inline size_t dtype_size(gkv_dtype dtype)
{
    return dtypes[dtype].size_bytes;
}

/* One element as a double and back, for printing and checking. Not for the data path.
 * Storing to an integer type drops the fraction and wraps. */
double dtype_load(gkv_dtype dtype, const void *data, size_t index);
void dtype_store(gkv_dtype dtype, void *data, size_t index, double value);
