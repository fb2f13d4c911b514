/* The shapes of keys and tensors. */
#pragma once

#include "base/option.h"

#include <string.h>

static inline shape shape_of(uint32_t ndim, const uint64_t *dims)
{
    shape out = {ndim};
    for (uint32_t d = 0; d < ndim; d++)
        out.dims[d] = dims[d];
    return out;
}

static inline shape shape_of_key(const gkv_key_info *key)
{
    return shape_of(key->ndim, key->shape);
}

static inline bool shape_equal(const shape *a, const shape *b)
{
    return a->ndim == b->ndim && memcmp(a->dims, b->dims, a->ndim * sizeof *a->dims) == 0;
}
